"""The keys and values that decoding keeps from step to step: (batch, heads, slots, size)."""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend.basics import GROWING_AXIS, Index, Shape, Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.tensors import indices, write_at
from keras_transformer.errors import InputError
from keras_transformer.layers.attention.pieces import Pieces
from keras_transformer.layers.masks import causal_mask
from keras_transformer.layers.positional_encoding import positions_of


class FixedCache(NamedTuple):
    """Its shapes never change, as XLA needs."""

    key: Tensor
    value: Tensor

    @staticmethod
    def write(buffer: Tensor, values: Tensor, start: Index) -> Tensor:
        return write_at(buffer, values, start)


class GrowingCache(NamedTuple):
    """It has exactly one slot for each token so far, which is less work on a CPU.

    Its keys and values are tensors, or `Pieces`.
    """

    key: Tensor
    value: Tensor

    @staticmethod
    def write(buffer: Tensor, values: Tensor, start: Index) -> Tensor:
        if isinstance(buffer, Pieces):
            return buffer._replace(recent=GrowingCache.write(buffer.recent, values, start))
        return ops.concatenate([buffer, values], axis=GROWING_AXIS)


class Memory(NamedTuple):
    """An encoder's output as one layer's keys and values. It stands in for that output."""

    key: Tensor
    value: Tensor

    @property
    def shape(self) -> Shape:
        """(batch, source length)."""
        return self.key.shape[0], self.key.shape[GROWING_AXIS]


class OpenCache:
    """A cache during one step. Attention updates it, and the caller takes its `state` back.

    The (batch, n, ...) new `tokens` go into the slots from `index`. Positions count the slots,
    unless both the new tokens' and all slots' are given.
    """

    def __init__(
        self,
        state: Any,
        index: Index,
        tokens: Tensor,
        position_ids: Tensor | None = None,
        key_position_ids: Tensor | None = None,
    ) -> None:
        if (position_ids is None) != (key_position_ids is None):
            raise InputError("`position_ids` and `key_position_ids` must be given together.")
        self.state, self.index, self.count = state, index, ops.shape(tokens)[1]
        check_room(state, index + self.count)
        self.slots = slot_count(state, index, self.count)
        self.positions = positions_of(tokens, position_ids, index)
        self.key_positions = indices(self.slots)[None] if position_ids is None else key_position_ids

    def update(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new tokens' keys and values, and returns those of all slots."""
        self.state = written(self.state, key, value, self.index)
        return self.state

    def causal_mask(self) -> Tensor:
        return causal_mask(self.count, self.slots, self.index)


def written(cache: FixedCache | GrowingCache, key: Tensor, value: Tensor, index: Index) -> Any:
    """The cache with new keys and values in it, from slot `index`."""
    return type(cache)(cache.write(cache.key, key, index), cache.write(cache.value, value, index))


def slot_count(cache: Any, index: Index, count: Index) -> Index:
    """How many keys `count` new tokens meet. Beside a state of another kind, just their own.

    It does not measure a growing cache, so that a graph makes one mask for all layers.
    """
    if isinstance(cache, FixedCache):
        return ops.shape(cache.key)[GROWING_AXIS]
    return index + count if isinstance(cache, GrowingCache) else count


def check_room(nest: Any, needed: Index) -> None:
    """Refuses if any fixed cache in the nest is too small."""
    if isinstance(nest, FixedCache):
        slots = ops.shape(nest.key)[GROWING_AXIS]
        room = slots if isinstance(slots, int) else "too few"
        check_at_most(needed, slots, f"`cache` has room for {room} tokens, but needs ")
    elif isinstance(nest, dict | list | tuple):
        for part in nest.values() if isinstance(nest, dict) else nest:
            check_room(part, needed)
