"""Learned positions: row (E) of the paper's Table 3."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Shape, Tensor, check_at_most, take_rows
from keras_transformer.errors import check_at_least
from keras_transformer.layers.base import SequenceLayer, arguments_of, register, sequence_width


@register
class LearnedPositionalEncoding(SequenceLayer):
    """Adds a trained vector for each position to (batch, length, width) inputs.

    Positions from `max_length` on are an error. `start_index` is the first token's position.

    >>> tuple(kt.LearnedPositionalEncoding(max_length=64)(np.zeros((2, 10, 16))).shape)
    (2, 10, 16)
    """

    def __init__(self, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_at_least(1, max_length=max_length)
        self.max_length = max_length

    def build(self, inputs_shape: Shape) -> None:
        width = sequence_width("inputs", inputs_shape)
        self.embeddings = self.add_weight(
            shape=(self.max_length, width),
            initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
            name="embeddings",
        )

    def call(self, inputs: Tensor, start_index: Any = 0) -> Tensor:
        sequence_width("inputs", inputs.shape, self.embeddings.shape[1])
        length = ops.shape(inputs)[1]
        check_at_most(
            start_index + length,
            self.max_length,
            f"Learned positions end at `max_length` {self.max_length}, but `inputs` need ",
        )
        positions = ops.arange(length, dtype="int32") + ops.cast(start_index, "int32")
        # In a graph, a failing look-up would race with the check, which has the clearer message.
        positions = ops.minimum(positions, self.max_length - 1)
        # The reshape makes TensorFlow's gradient dense.
        table = ops.reshape(self.embeddings, self.embeddings.shape)
        return self._as_compute_dtype(inputs) + self._as_compute_dtype(take_rows(table, positions))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, LearnedPositionalEncoding)
