"""Checking and combining masks. True means that a position may be attended to."""

import functools
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.checks import check_not_negative
from keras_transformer_runtime.errors import InputError

# Added to float32 scores. Finite, so that a fully masked row gives no NaN.
MASKED = -1e30


def all_of(*masks: Tensor | None) -> Tensor | None:
    """The logical and of the masks that are not None."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, given) if given else None


def zero_without_keys(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the (..., queries, any size) rows of the queries that may attend to nothing."""
    if mask is None:
        return rows
    return rows * ops.cast(ops.any(mask, axis=-1, keepdims=True), rows.dtype)


def padding_mask_of(sequence: Tensor, **masks: Tensor | None) -> Tensor | None:
    """Joins masks, given by argument name, that must each be (batch, length) as `sequence` is."""
    sizes = {"batch": sequence.shape[0], "length": sequence.shape[1]}
    given = {name: _boolean(name, mask) for name, mask in masks.items() if mask is not None}
    for name, mask in given.items():
        check_shape(name, mask, sizes, broadcast=("batch",))
    return all_of(*given.values())


def attention_mask_of(
    name: str, mask: Tensor | None, query: Tensor, key_count: Any, num_heads: Any
) -> Tensor | None:
    """Gives ([batch, [heads,]] queries, keys) all four axes. Any size may be 1."""
    if mask is None:
        return None
    return _with_four_axes(name, _boolean(name, mask), query, key_count, num_heads)


def attention_bias_of(
    bias: Tensor | None, query: Tensor, key_count: Any, num_heads: Any
) -> Tensor | None:
    """The same for a bias, in float32. -inf in it masks a key."""
    if bias is None:
        return None
    bias = ops.convert_to_tensor(bias)
    if keras.backend.standardize_dtype(bias.dtype) == "bool":
        raise InputError("`attention_bias` must hold numbers. Pass a mask as `attention_mask`.")
    bias = ops.maximum(ops.cast(bias, "float32"), MASKED / 4)  # Masked keys must stay far lower.
    return _with_four_axes("attention_bias", bias, query, key_count, num_heads)


def check_shape(name: str, tensor: Tensor, sizes: dict[str, Any], broadcast: tuple) -> None:
    """Compares the sizes that are known. The axes in `broadcast` may also have size 1."""
    shape = tuple(tensor.shape)
    fits = len(shape) == len(sizes) and all(
        not (isinstance(actual, int) and isinstance(expected, int))
        or actual == expected
        or (actual == 1 and axis in broadcast)
        for actual, (axis, expected) in zip(shape, sizes.items(), strict=True)
    )
    if not fits:
        raise InputError(
            f"`{name}` must have shape ({', '.join(sizes)}) = {tuple(sizes.values())}, "
            f"but has {shape}."
        )


def _with_four_axes(name: str, tensor: Tensor, query: Tensor, keys: Any, heads: Any) -> Tensor:
    sizes = {"batch": query.shape[0], "heads": heads, "queries": query.shape[1], "keys": keys}
    missing = {2: ("batch", "heads"), 4: ()}.get(len(tensor.shape), ("heads",))
    sizes = {axis: size for axis, size in sizes.items() if axis not in missing}
    check_shape(name, tensor, sizes, broadcast=tuple(sizes))
    for axis in missing:
        tensor = ops.expand_dims(tensor, 0 if axis == "batch" else 1)
    return tensor


def _boolean(name: str, mask: Tensor) -> Tensor:
    """An additive mask, of 0 and a very low number, would be read the wrong way round."""
    mask = ops.convert_to_tensor(mask)
    dtype = keras.backend.standardize_dtype(mask.dtype)
    if dtype == "bool":
        return mask
    message = f"`{name}` must be boolean, with True where attention is allowed, but has "
    if keras.backend.is_float_dtype(dtype):
        raise InputError(f"{message}dtype {dtype}. Pass an additive mask as `attention_bias`.")
    if not keras.backend.is_keras_tensor(mask):
        check_not_negative(ops.min(ops.cast(mask, "float32"), initial=0), f"{message}the value ")
    return ops.cast(mask, "bool")
