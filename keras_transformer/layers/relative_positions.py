"""Positions that act inside attention: rotary embeddings and ALiBi."""

import numpy as np
from keras import ops

from keras_transformer.backend import Tensor

RELATIVE_POSITIONS = ("rotary", "alibi")


def position_angles(positions: Tensor, size: int, max_wavelength: float = 10000) -> Tensor:
    """position / max_wavelength^(2i / size) for each pair i: (length,) -> (length, size / 2).

    Always float32, because bfloat16 cannot tell positions above 256 apart.
    """
    frequencies = float(max_wavelength) ** (-np.arange(0, size, 2) / size)
    return ops.cast(positions, "float32")[:, None] * ops.convert_to_tensor(frequencies, "float32")


def rotate(heads: Tensor, positions: Tensor) -> Tensor:
    """Rotary embedding (Su et al., 2021) of (batch, heads, length, size) at (length,) positions.

    Feature i is paired with feature i + size / 2.
    """
    angles = position_angles(positions, heads.shape[-1])
    cos, sin = ops.cast(ops.cos(angles), heads.dtype), ops.cast(ops.sin(angles), heads.dtype)
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def alibi_slopes(num_heads: int) -> list[float]:
    """Each head's penalty for one position of distance (Press et al., 2022).

    Heads beyond a power of two take every other slope of the next power.
    """
    power = 1 << (num_heads.bit_length() - 1)
    exponents = [*range(1, power + 1), *(extra + 0.5 for extra in range(num_heads - power))]
    return [2 ** (-8 * exponent / power) for exponent in exponents]
