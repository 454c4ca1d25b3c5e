"""Positions that act inside attention: rotary embeddings and ALiBi."""

from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.tensors import indices
from keras_transformer.layers.masks import check_shape

RELATIVE_POSITIONS = ("rotary", "alibi")
ROTARY_PAIRINGS = ("halves", "adjacent")


def positions_of(sequence: Tensor, position_ids: Tensor | None, start: Any = 0) -> Tensor:
    """The int32 (batch or 1, length) positions of a (batch, length, width) sequence."""
    if position_ids is None:
        return (indices(ops.shape(sequence)[1]) + ops.cast(start, "int32"))[None]
    position_ids = ops.cast(ops.convert_to_tensor(position_ids), "int32")
    sizes = {"batch": sequence.shape[0], "length": sequence.shape[1]}
    check_shape("position_ids", position_ids, sizes, broadcast=("batch",))
    return position_ids


def position_angles(positions: Tensor, pairs: np.ndarray, size: int, base: float) -> Tensor:
    """position / base^(2i / size) for each i in `pairs`: (...) -> (..., pairs).

    Always float32, because bfloat16 cannot tell positions above 256 apart.
    """
    frequencies = ops.convert_to_tensor(float(base) ** (-2 * pairs / size), "float32")
    return ops.expand_dims(ops.cast(positions, "float32"), -1) * frequencies


def rotate(heads: Tensor, positions: Tensor, base: float, pairing: str) -> Tensor:
    """Rotary embedding (Su et al., 2021) of (batch, heads, length, size) at (batch, length)."""
    size = heads.shape[-1]
    angles = position_angles(ops.expand_dims(positions, 1), np.arange(size // 2), size, base)
    cos, sin = ops.cast(ops.cos(angles), heads.dtype), ops.cast(ops.sin(angles), heads.dtype)
    if pairing == "halves":
        first, second = ops.split(heads, 2, axis=-1)
    else:  # Queries and keys both come out in halves, which their product does not notice.
        first, second = heads[:, :, :, 0::2], heads[:, :, :, 1::2]
    return ops.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def distances(query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """How far each key lies behind each query: (..., queries, keys)."""
    return ops.expand_dims(query_positions, -1) - ops.expand_dims(key_positions, -2)


def alibi_bias(num_heads: int, behind: Tensor) -> Tensor:
    """(..., 1, queries, keys) distances give a (..., heads, queries, keys) bias."""
    slopes = ops.convert_to_tensor(np.reshape(alibi_slopes(num_heads), (-1, 1, 1)), "float32")
    return -slopes * ops.cast(ops.abs(behind), "float32")


def alibi_slopes(num_heads: int) -> list[float]:
    """Each head's penalty for one position of distance (Press et al., 2022).

    Heads beyond a power of two take every other slope of the next power.
    """
    power = 1 << (num_heads.bit_length() - 1)
    exponents = [*range(1, power + 1), *(extra + 0.5 for extra in range(num_heads - power))]
    return [2 ** (-8 * exponent / power) for exponent in exponents]
