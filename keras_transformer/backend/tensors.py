"""Operations in the form that each backend runs best."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import BACKEND, GROWING_AXIS, Tensor

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax


def softmax(scores: Tensor) -> Tensor:
    """Over the last axis. `ops.softmax` warns when that has size 1, as it may in decoding."""
    if BACKEND == "tensorflow":
        return tf.nn.softmax(scores)
    return jax.nn.softmax(scores) if BACKEND == "jax" else scores.softmax(-1)


def activate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`activation(x)`. TensorFlow's own GELU uses erfc, which ONNX does not have.

    Its SiLU has a custom gradient, of which every load of a SavedModel would warn.
    """
    if BACKEND == "tensorflow" and activation is keras.activations.silu:
        return x * tf.sigmoid(x)
    if BACKEND == "tensorflow" and activation is keras.activations.gelu:
        return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))
    return activation(x)


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, without the ops that `ops.take` spends on negative indices."""
    return tf.gather(tensor, rows) if BACKEND == "tensorflow" else ops.take(tensor, rows, axis=0)


def take_per_row(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[b, indices[b, k]]`: (batch, n, ...) and (batch, k) give (batch, k, ...)."""
    if BACKEND == "tensorflow":
        return tf.gather(tensor, indices, batch_dims=1)
    trailing = (1,) * (len(tensor.shape) - 2)
    return ops.take_along_axis(tensor, ops.reshape(indices, (*indices.shape, *trailing)), axis=1)


def write_at(buffer: Tensor, values: Tensor, start: Tensor) -> Tensor:
    """Overwrites `buffer` with `values`, from `start` along the growing axis."""
    if BACKEND == "jax":
        return jax.lax.dynamic_update_slice_in_dim(buffer, values, start, GROWING_AXIS)
    # TensorFlow's slice update is an XLA op, which TF Serving cannot run.
    count = ops.shape(values)[GROWING_AXIS]
    offsets = ops.arange(ops.shape(buffer)[GROWING_AXIS], dtype="int32") - start
    spread = ops.take(values, ops.clip(offsets, 0, count - 1), axis=GROWING_AXIS)
    written = ops.logical_and(offsets >= 0, offsets < count)
    trailing = (1,) * (len(buffer.shape) - GROWING_AXIS - 1)
    return ops.where(ops.reshape(written, (-1, *trailing)), spread, buffer)


def transposed(matrices: Tensor) -> Tensor:
    """Swaps the last two axes, in the form that TensorFlow folds into a following product."""
    *leading, rows, columns = range(len(matrices.shape))
    return ops.transpose(matrices, (*leading, columns, rows))


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """left rightᵀ. Inside a decoding loop, TensorFlow would otherwise copy `right` first."""
    if BACKEND == "tensorflow":
        return tf.matmul(left, right, transpose_b=True)
    return ops.matmul(left, transposed(right))


def smaller(first: Any, second: Any) -> Any:
    """The minimum of two sizes, which stays a Python number if both are."""
    both_known = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if both_known else ops.minimum(first, second)


def indices(count: Any) -> Tensor:
    return ops.arange(count, dtype="int32")


def stable_argsort(values: Tensor) -> Tensor:
    """Along the last axis, with equal values left in their order."""
    if BACKEND == "tensorflow":
        return tf.argsort(values, stable=True)
    return ops.cast(values.argsort(stable=True), "int32")
