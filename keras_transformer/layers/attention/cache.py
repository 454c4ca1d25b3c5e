"""The keys and values that decoding keeps from step to step: (batch, heads, slots, size)."""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import GROWING_AXIS, Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.tensors import write_at
from keras_transformer.layers.attention.attention import attend
from keras_transformer.layers.attention.heads import join_heads, split_heads
from keras_transformer.layers.masks import attention_mask_of


class FixedCache(NamedTuple):
    """Its shapes never change, as XLA needs."""

    key: Tensor
    value: Tensor

    @staticmethod
    def write(buffer: Tensor, values: Tensor, start: Tensor) -> Tensor:
        return write_at(buffer, values, start)


class GrowingCache(NamedTuple):
    """It has exactly one slot for each token so far, which is less work on a CPU."""

    key: Tensor
    value: Tensor

    @staticmethod
    def write(buffer: Tensor, values: Tensor, start: Tensor) -> Tensor:
        return ops.concatenate([buffer, values], axis=GROWING_AXIS)


class Memory(NamedTuple):
    """Of an encoder's output, which decoding only reads."""

    key: Tensor
    value: Tensor


def slot_count(cache: Any, index: Any, count: Any) -> Any:
    """How many keys `count` new tokens meet. Beside a state of another kind, just their own."""
    if isinstance(cache, FixedCache):
        return ops.shape(cache.key)[GROWING_AXIS]
    return index + count if isinstance(cache, GrowingCache) else count


def check_room(nest: Any, needed: Any) -> None:
    """Refuses if any fixed cache in the nest is too small."""
    if isinstance(nest, FixedCache):
        slots = ops.shape(nest.key)[GROWING_AXIS]
        room = slots if isinstance(slots, int) else "too few"
        check_at_most(needed, slots, f"`cache` has room for {room} tokens, but needs ")
    elif isinstance(nest, dict | list | tuple):
        for part in nest.values() if isinstance(nest, dict) else nest:
            check_room(part, needed)


def memorize(attention: Any, sequence: Tensor) -> Memory:
    """What a `MultiHeadAttention` needs of an encoder's (batch, length, width) output."""
    return Memory(
        *(split_heads(each, sequence) for each in (attention.key_dense, attention.value_dense))
    )


def attend_to_memory(attention: Any, x: Tensor, memory: Memory, mask: Tensor | None) -> Tensor:
    """That layer's result for (batch, length, width), with a (batch, source length) mask."""
    if mask is not None:
        rows, keys = ops.expand_dims(mask, 1), memory.key.shape[GROWING_AXIS]
        mask = attention_mask_of("encoder_padding_mask", rows, x, keys, None)
    outputs, _ = attend(split_heads(attention.query_dense, x), *memory, mask)
    return join_heads(attention.output_dense, outputs)
