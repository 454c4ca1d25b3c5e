"""The keys and values of texts that have been read, which serve any text that begins alike.

A token's keys and values depend only on the tokens before it and on the weights. That holds with
windows too, and for each kind of `RotaryScaling`, since none depends on the length of the text.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras

from keras_transformer.backend.basics import GROWING_AXIS, Tensor
from keras_transformer.tasks.generate.groups import common_length

KEPT_BYTES, KEPT_TEXTS = 256 * 2**20, 32
_SHORTEST = 8  # Fewer tokens are read faster than they are copied.


class Beginning(NamedTuple):
    token_ids: tuple[int, ...] = ()
    # Each layer's keys and values, (1, heads, slots, size). Slots past the tokens mean nothing.
    layers: Sequence[Tensor] = ()

    def cut(self, length: int) -> "Beginning":
        """Its first tokens, with one slot for each."""
        if self.layers and self.layers[0].shape[GROWING_AXIS] != length:
            return Beginning(self.token_ids[:length], [each[:, :, :length] for each in self.layers])
        return self

    @property
    def size(self) -> int:
        """In bytes."""
        bits = int(keras.backend.standardize_dtype(self.layers[0].dtype)[-2:])  # As in "float32"
        return sum(math.prod(each.shape) for each in self.layers) * bits // 8


class Beginnings:
    """The most recently used ones, within `KEPT_BYTES`.

    Tensors never change, and the list is replaced whole, so threads and paused streams need no
    lock. At worst one of two texts that are kept at the same moment is lost.

    Attributes:
        weights: Stands for the weights that they were read with.
    """

    def __init__(self, weights: Hashable = None) -> None:
        self.weights, self._kept = weights, list[Beginning]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Beginnings, ()  # A copy of a generator has weights of its own.

    def known_length(self, token_ids: Sequence[int]) -> int:
        return max((common_length(token_ids, each.token_ids) for each in self._kept), default=0)

    def longest(self, token_ids: Sequence[int], *others: Beginning) -> Beginning:
        """As much of these ids as is known here or to the `others`, which may be nothing."""
        choices = [Beginning(), *others, *reversed(self._kept)]
        best = max(choices, key=lambda each: common_length(token_ids, each.token_ids))
        length = common_length(token_ids, best.token_ids)
        return best.cut(length) if length >= _SHORTEST else Beginning()

    def keep(self, new: Beginning) -> None:
        """It takes the place of those that it begins with. The oldest make room for it."""
        if len(new.token_ids) < _SHORTEST:
            return
        if new.size > KEPT_BYTES:
            fitting = KEPT_BYTES * new.layers[0].shape[GROWING_AXIS] // new.size
            new = new.cut(min(fitting, len(new.token_ids)))
        earlier = self._kept
        new = next((each for each in earlier if _begins_with(each, new)), new)
        kept = [*(each for each in earlier if not _begins_with(new, each)), new][-KEPT_TEXTS:]
        sizes = [each.size for each in kept]
        self._kept = [each for n, each in enumerate(kept) if sum(sizes[n:]) <= KEPT_BYTES]


def _begins_with(longer: Beginning, shorter: Beginning) -> bool:
    return longer.token_ids[: len(shorter.token_ids)] == shorter.token_ids
