"""Sinusoidal positions: section 3.5 of the paper."""

from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import SequenceLayer, register, sequence_width
from keras_transformer.layers.relative_positions import position_angles, positions_of
from keras_transformer_runtime.errors import check_positive


@register
class PositionalEncoding(SequenceLayer):
    """Adds the paper's interleaved sines and cosines to (batch, length, width) inputs.

    It has no weights and no greatest length. Positions count from `start_index`, unless
    (batch, length) `position_ids` give each row its own.

    >>> encoded = kt.PositionalEncoding()(np.zeros((1, 3, 4)))
    >>> keras.ops.convert_to_numpy(encoded)[0, 0].tolist()
    [0.0, 1.0, 0.0, 1.0]
    """

    def __init__(self, max_wavelength: float = 10000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(max_wavelength=max_wavelength)
        self.max_wavelength = max_wavelength

    def build(self, inputs_shape: Shape) -> None:
        sequence_width("inputs", inputs_shape)

    def call(
        self, inputs: Tensor, start_index: Any = 0, *, position_ids: Tensor | None = None
    ) -> Tensor:
        features = np.arange(sequence_width("inputs", inputs.shape))
        positions = positions_of(inputs, position_ids, start_index)
        angles = position_angles(positions, features // 2, len(features), self.max_wavelength)
        encoding = ops.where(features % 2 == 0, ops.sin(angles), ops.cos(angles))
        return self._as_compute_dtype(inputs) + self._as_compute_dtype(encoding)
