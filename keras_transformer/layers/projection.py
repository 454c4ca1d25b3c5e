"""Fast ways to apply stock Keras layers.

The weights live in `Dense`, `EinsumDense` and `ReversibleEmbedding`, so that `quantize` and LoRA
find them. Unless a layer is quantized, we multiply by its weights ourselves.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor


def xavier_uniform(input_shape: tuple, output_shape: tuple) -> keras.initializers.Initializer:
    """Xavier for a kernel with a heads axis, whose fans cannot be read off its shape."""
    limit = math.sqrt(6 / (math.prod(input_shape) + math.prod(output_shape)))
    return keras.initializers.RandomUniform(-limit, limit)


def project(layer: Any, inputs: Tensor, input_axes: int = 1) -> Tensor:
    """`layer(inputs)` as one plain matrix product over the last `input_axes` axes.

    TensorFlow fuses that form with its bias, and differentiates it without transposing.
    """
    if layer.quantization_mode:
        return layer(inputs)
    kernel = ops.cast(layer.kernel, inputs.dtype)
    fan_in, output_shape = math.prod(kernel.shape[:input_axes]), tuple(kernel.shape[input_axes:])
    outputs = ops.matmul(ops.reshape(inputs, (-1, fan_in)), ops.reshape(kernel, (fan_in, -1)))
    if layer.bias is not None:
        outputs = ops.add(outputs, ops.reshape(ops.cast(layer.bias, inputs.dtype), (-1,)))
    return reshape_rows(outputs, inputs, input_axes, output_shape)


def reshape_rows(rows: Tensor, inputs: Tensor, input_axes: int, row_shape: tuple) -> Tensor:
    """Gives a matrix the axes of `inputs` but for its last `input_axes`, then `row_shape`."""
    leading = tuple(inputs.shape[:-input_axes])
    if not all(isinstance(size, int) and size for size in leading[1:]):
        leading = ops.shape(inputs)[:-input_axes]
    elif leading[:1] == (None,):
        leading = (-1, *leading[1:])  # A constant shape saves ops in every decoding step.
    return ops.reshape(rows, (*leading, *row_shape))


def look_up(embedding: Any, token_ids: Tensor) -> Tensor:
    """`embedding(token_ids)`, with a dense gradient: Adam mis-steps on repeated sparse rows."""
    if embedding.quantization_mode:
        return embedding(token_ids)
    # The reshape changes nothing going forward, and makes the gradient dense going back.
    table = ops.reshape(embedding.embeddings, (embedding.input_dim, embedding.output_dim))
    return ops.cast(ops.take(table, token_ids, axis=0), embedding.compute_dtype)


def reverse_look_up(embedding: Any) -> Callable[[Tensor], Tensor]:
    """`embedding(rows, reverse=True)` for use in a loop: (rows, width) -> (rows, vocabulary).

    The table is transposed here, once. With few rows that makes the product several times faster.
    """
    if embedding.quantization_mode:
        return lambda rows: embedding(rows, reverse=True)
    columns = ops.transpose(ops.cast(embedding.embeddings, embedding.compute_dtype))
    return lambda rows: ops.matmul(rows, columns)
