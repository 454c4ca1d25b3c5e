"""Dropout that draws a different mask on each replica."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.randomness import random_keep_mask, replica_seed
from keras_transformer.layers.base import SequenceLayer, register


def drop(inputs: Tensor, rate: float, seed: Tensor | None) -> Tensor:
    """Inverted dropout. Without a seed, `inputs` are returned as they are."""
    if seed is None:
        return inputs
    keep = ops.cast(random_keep_mask(inputs, rate, seed), inputs.dtype)
    return inputs * (keep * (1 / (1 - rate)))


@register
class ReplicaDropout(SequenceLayer):
    """Keras's `Dropout` gives all replicas of a strategy the same mask. This one does not."""

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate
        if rate:
            self.seed_generator = keras.random.SeedGenerator()
        self.built = True

    def next_seed(self, training: bool | None) -> Tensor | None:
        """A fresh seed for `drop`, or None when nothing is to be dropped."""
        return replica_seed(self.seed_generator.next()) if training and self.rate else None

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return drop(inputs, self.rate, self.next_seed(training))
