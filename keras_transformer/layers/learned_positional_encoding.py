"""Learned positions: row (E) of the paper's Table 3."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.tensors import take_rows
from keras_transformer.layers.base import SequenceLayer, register, sequence_width
from keras_transformer.layers.relative_positions import positions_of
from keras_transformer_runtime.errors import check_at_least


@register
class LearnedPositionalEncoding(SequenceLayer):
    """Adds a trained vector for each position to (batch, length, width) inputs.

    Positions count from `start_index`, unless (batch, length) `position_ids` give each row its
    own. One from `max_length` on is an error or, where XLA allows no error, gives NaN.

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

    def call(
        self, inputs: Tensor, start_index: Any = 0, *, position_ids: Tensor | None = None
    ) -> Tensor:
        sequence_width("inputs", inputs.shape, self.embeddings.shape[1])
        positions = positions_of(inputs, position_ids, start_index)
        if position_ids is None:
            needed = start_index + ops.shape(inputs)[1]
        else:
            needed = ops.max(positions, initial=-1) + 1
        check_positions(needed, self.max_length, "inputs")
        # In a graph, a failing look-up would race with the check, which has the clearer message.
        known = ops.clip(positions, 0, self.max_length - 1)
        # The reshape makes TensorFlow's gradient dense.
        rows = take_rows(ops.reshape(self.embeddings, self.embeddings.shape), known)
        rows = ops.where(ops.expand_dims(ops.equal(positions, known), -1), rows, float("nan"))
        return self._as_compute_dtype(inputs) + self._as_compute_dtype(rows)


def check_positions(needed: Any, max_length: int, argument: str) -> None:
    message = f"Learned positions end at `max_length` {max_length}, but `{argument}` need "
    check_at_most(needed, max_length, message)
