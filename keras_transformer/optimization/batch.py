"""What the training step of every backend does with a batch."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend import BACKEND, Tensor


class WeightedBatch(NamedTuple):
    inputs: Any
    targets: Tensor  # (rows, length) ids
    weights: Tensor  # (rows, length), 0 at padding

    def split(self, parts: int) -> "WeightedBatch":
        """Adds a first axis of `parts` equal micro-batches, filled up with rows of padding."""

        def stacked(tensor: Tensor) -> Tensor:
            rows, length = ops.shape(tensor)
            padded = ops.pad(tensor, [(0, -rows % parts), (0, 0)])
            if BACKEND == "jax":  # So that each part has rows on each device
                return ops.swapaxes(ops.reshape(padded, (-1, parts, length)), 0, 1)
            return ops.reshape(padded, (parts, -(-rows // parts), length))

        return keras.tree.map_structure(stacked, self)


class Sums(NamedTuple):
    """Totals over real tokens. Unlike means, they add up over micro-batches and replicas."""

    loss: Tensor
    correct: Tensor
    tokens: Tensor

    def logs(self) -> dict[str, Tensor]:
        return {
            "loss": ops.divide_no_nan(self.loss, self.tokens),
            "token_accuracy": ops.divide_no_nan(self.correct, self.tokens),
            "tokens": self.tokens,
        }


def add_nests(first: Any, second: Any) -> Any:
    return keras.tree.map_structure(lambda left, right: left + right, first, second)
