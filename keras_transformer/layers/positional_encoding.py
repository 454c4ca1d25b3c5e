"""Sinusoidal positions: section 3.5 of the paper."""

from typing import Any

from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.errors import check_positive
from keras_transformer.layers.base import SequenceLayer, arguments_of, register, sequence_width
from keras_transformer.layers.relative_positions import position_angles


@register
class PositionalEncoding(SequenceLayer):
    """Adds the paper's interleaved sines and cosines to (batch, length, width) inputs.

    It has no weights and no greatest length. `start_index` is the first token's position.

    >>> encoded = kt.PositionalEncoding()(np.zeros((1, 3, 4)))
    >>> keras.ops.convert_to_numpy(encoded)[0, 0].tolist()
    [0.0, 1.0, 0.0, 1.0]
    """

    def __init__(self, max_wavelength: float = 10000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(max_wavelength=max_wavelength)
        self.max_wavelength = max_wavelength
        self.built = True

    def call(self, inputs: Tensor, start_index: Any = 0) -> Tensor:
        width, length = sequence_width("inputs", inputs.shape), ops.shape(inputs)[1]
        positions = ops.arange(length, dtype="int32") + ops.cast(start_index, "int32")
        angles = position_angles(positions, width, self.max_wavelength)
        pairs = ops.stack([ops.sin(angles), ops.cos(angles)], axis=-1)
        encoding = ops.reshape(pairs, (length, width + width % 2))[:, :width]
        return self._as_compute_dtype(inputs) + self._as_compute_dtype(encoding)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, PositionalEncoding)
