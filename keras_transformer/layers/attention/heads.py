"""Between (batch, length, width) and (batch, heads, length, size)."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.tensors import take_per_row
from keras_transformer.layers.projection import project, xavier_uniform
from keras_transformer_runtime.errors import InputError


def heads_dense(
    inputs: tuple, outputs: tuple, use_bias: bool, gain: float, dtype: Any, name: str
) -> keras.layers.EinsumDense:
    """A projection from (width,) to (heads, size), or the other way."""
    equation = "btd,dhk->bthk" if len(inputs) == 1 else "bthk,hkd->btd"
    return keras.layers.EinsumDense(
        equation,
        output_shape=(None, *outputs),
        bias_axes=equation[-len(outputs) :] if use_bias else None,
        kernel_initializer=xavier_uniform(inputs, outputs, gain),
        dtype=dtype,
        name=name,
    )


def split_heads(dense: Any, sequence: Tensor) -> Tensor:
    return swap_heads(project(dense, sequence))


def join_heads(dense: Any, heads: Tensor) -> Tensor:
    return project(dense, swap_heads(heads), input_axes=2)


def swap_heads(tensor: Tensor) -> Tensor:
    """(batch, length, heads, size) <-> (batch, heads, length, size)."""
    sizes = tuple(tensor.shape[1:3])
    if sizes in ((None, 1), (1, None)):  # tf2onnx turns this transpose into a wrong reshape.
        return ops.expand_dims(ops.squeeze(tensor, 1 + sizes.index(1)), 1 + sizes.index(None))
    return ops.transpose(tensor, (0, 2, 1, 3))


def take_positions(heads: Tensor, order: Tensor) -> Tensor:
    """Reorders each row of (batch, heads, length, size) by (batch, length) indices."""
    return swap_heads(take_per_row(swap_heads(heads), order))


def per_head(left: Tensor, right: Tensor, times: Callable = ops.matmul) -> Tensor:
    """Each head's matrix product, where a group of `left`'s heads may share one of `right`'s."""
    if len(left.shape) != 4 or left.shape[1] == right.shape[1]:
        return times(left, right)
    # A group's rows go one below the other, so that the shared cache is never copied.
    (batch, heads, rows, inner), groups = ops.shape(left), right.shape[1]
    product = times(ops.reshape(left, (batch, groups, heads // groups * rows, inner)), right)
    return ops.reshape(product, (batch, heads, rows, ops.shape(product)[3]))


def for_each_head(shared: Tensor, num_heads: int) -> Tensor:
    """Repeats (batch, groups, length, size) keys or values, so that each head has its own."""
    groups = shared.shape[1]
    if groups == num_heads:
        return shared
    batch, _, length, size = ops.shape(shared)
    repeated = ops.tile(ops.reshape(shared, (-1, 1, length * size)), (1, num_heads // groups, 1))
    return ops.reshape(repeated, (batch, num_heads, length, size))


def check_heads(query: tuple, key: tuple, value: tuple) -> None:
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) != 4:
            raise InputError(
                f"`{name}` must have shape (batch, length, heads, size), but has {shape}."
            )
    if key[2:] != query[2:]:
        raise InputError(f"`key` must have the heads and size of `query` {query}, but has {key}.")
    if value[1:3] != key[1:3] and None not in (*value[1:3], *key[1:3]):
        raise InputError(f"`value` must have the length and heads of `key` {key}, but has {value}.")
