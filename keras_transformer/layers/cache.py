"""The keys and values that decoding keeps from step to step."""

from typing import NamedTuple

from keras import ops

from keras_transformer.backend import GROWING_AXIS, Tensor, write_at


class FixedCache(NamedTuple):
    """(batch, heads, slots, size) tensors whose shapes never change, as XLA needs."""

    key: Tensor
    value: Tensor

    @staticmethod
    def write(buffer: Tensor, values: Tensor, start: Tensor) -> Tensor:
        return write_at(buffer, values, start)


class GrowingCache(NamedTuple):
    """The same with exactly one slot for each token so far, which is less work on a CPU."""

    key: Tensor
    value: Tensor

    @staticmethod
    def write(buffer: Tensor, values: Tensor, start: Tensor) -> Tensor:
        return ops.concatenate([buffer, values], axis=GROWING_AXIS)


KeyValueCache = FixedCache | GrowingCache
