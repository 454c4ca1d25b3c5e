"""Checking and combining masks. True means that a position may be attended to."""

import functools
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.errors import InputError


def all_of(*masks: Tensor | None) -> Tensor | None:
    """The logical and of the masks that are not None."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, given) if given else None


def padding_mask_of(sequence: Tensor, **masks: Tensor | None) -> Tensor | None:
    """Joins masks, given by argument name, that must each be (batch, length) as `sequence` is."""
    sizes = {"batch": sequence.shape[0], "length": sequence.shape[1]}
    return all_of(
        *(
            _checked(name, mask, sizes, ("batch",))
            for name, mask in masks.items()
            if mask is not None
        )
    )


def attention_mask_of(
    name: str, mask: Tensor | None, query: Tensor, key_count: Any, num_heads: Any
) -> Tensor | None:
    """Gives ([batch, [heads,]] queries, keys) all four axes. Any size may be 1."""
    if mask is None:
        return None
    mask = ops.convert_to_tensor(mask)
    rank = len(mask.shape)
    sizes = {"batch": query.shape[0], "heads": num_heads}
    sizes |= {"queries": query.shape[1], "keys": key_count}
    for axis in {2: ("batch", "heads"), 4: ()}.get(rank, ("heads",)):
        del sizes[axis]
    mask = _checked(name, mask, sizes, tuple(sizes))
    if rank == 2:
        return mask[None, None]
    return mask[:, None] if rank == 3 else mask


def _checked(name: str, mask: Tensor, sizes: dict[str, Any], broadcast: tuple[str, ...]) -> Tensor:
    mask = ops.convert_to_tensor(mask)
    if keras.backend.is_float_dtype(mask.dtype):
        # An additive mask of 0 and -inf would be read the wrong way round.
        raise InputError(
            f"`{name}` must be boolean, with True where attention is allowed, "
            f"but has dtype {keras.backend.standardize_dtype(mask.dtype)}."
        )
    shape = tuple(mask.shape)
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
    return ops.cast(mask, "bool")
