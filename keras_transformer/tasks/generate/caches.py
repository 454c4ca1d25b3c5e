"""A batch's cache between steps: starting one after a beginning, and moving rows between them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_transformer.backend.basics import GROWING_AXIS, Tensor
from keras_transformer.backend.tensors import take_rows
from keras_transformer.tasks.generate.beginnings import Beginning
from keras_transformer.tasks.generate.completion import Completion


class FlatCache(NamedTuple):
    """A `Decoder`'s cache as programs take it. Lists have each layer's keys and values.

    If it has `shared` and `settled`, those and `layers` are the three `Pieces`.
    """

    slots: int  # How many are written
    count: Tensor  # (rows, 1): the tokens of each row
    seen: Tensor  # (rows, 1, slots, or any fixed room): True where a row has a token
    layers: Sequence[Tensor]
    shared: Sequence[Tensor] = ()
    settled: Sequence[Tensor] = ()

    def of_rows(self, rows: Sequence[int]) -> "FlatCache":
        """For a cache that is not in pieces."""
        index = np.array(rows, "int32")
        count, seen, *layers = (take_rows(a, index) for a in (self.count, self.seen, *self.layers))
        return FlatCache(self.slots, count, seen, layers)


class Part(NamedTuple):
    """Some rows of a cache in pieces."""

    cache: FlatCache
    rows: Mapping[int, Completion]  # By their numbers there
    common: int  # So many of its first shared slots may stay shared.


def copied_into(empty: FlatCache, beginning: Beginning) -> FlatCache:
    """A cache in which each row has its own copy of the beginning."""
    length, (rows, _, room) = len(beginning.token_ids), empty.seen.shape
    if not length:
        return empty
    layers = beginning.cut(length).layers
    if room:
        layers = [ops.pad(each, [(0, 0), (0, 0), (0, room - length), (0, 0)]) for each in layers]
    if rows > 1:
        layers = [ops.tile(each, (rows, 1, 1, 1)) for each in layers]
    seen = np.tile(np.arange(room or length) < length, (rows, 1, 1))
    return _cache_with(seen, layers)._replace(slots=length)


def shared_by(empty: FlatCache, beginning: Beginning) -> FlatCache:
    """A cache in pieces, which holds the beginning once for all of its rows."""
    length, rows = len(beginning.token_ids), empty.seen.shape[0]
    shared = beginning.layers if length else [each[:1] for each in empty.layers]
    return _cache_with(np.ones((rows, 1, length), bool), empty.layers, shared, empty.layers)


def joined(parts: Sequence[Part], start: FlatCache) -> FlatCache:
    """The rows of all parts as one cache, in which their own tokens are settled, without gaps.

    `start` has as many rows, and only shared slots. They begin with each part's `common` ones.
    """
    sources: list[Sequence[Tensor]] = []
    places, held, offset = [], [], 0
    for cache, numbers, common in parts:
        seen, addresses = ops.convert_to_numpy(cache.seen)[:, 0], []
        pieces = [cache.settled, cache.layers]
        common = min(common, width := cache.shared[0].shape[GROWING_AXIS])
        if common < width:
            pieces.insert(0, [each[:, :, common:] for each in cache.shared])
        for piece in pieces:  # All of them will be rows of one matrix.
            shape = tuple(piece[0].shape[:3])
            own = offset + np.arange(np.prod(shape), dtype="int32").reshape(shape)
            addresses.append(np.broadcast_to(own, (len(seen), *shape[1:])))
            sources += [piece] if own.size else []
            offset += own.size
        whole = np.concatenate(addresses, axis=GROWING_AXIS)
        places += [whole[row][:, seen[row, common:]] for row in numbers]
        held += [int(seen[row, :common].sum()) for row in numbers]

    lengths = [each.shape[1] for each in places]
    index = np.stack([np.pad(a, [(0, 0), (0, max(lengths) - a.shape[1])], "edge") for a in places])
    index = ops.convert_to_tensor(index)
    settled = [
        take_rows(ops.concatenate([ops.reshape(a, (-1, a.shape[3])) for a in tensors]), index)
        for tensors in zip(*sources, strict=True)
    ]
    shared = start.shared
    if start.slots > max(held):  # No row sees the others.
        shared = [each[:, :, : max(held)] for each in shared]
    seen = np.hstack([np.arange(max(each)) < np.array(each)[:, None] for each in (held, lengths)])
    return _cache_with(seen[:, None], start.layers, shared, settled)


def in_one_piece(cache: FlatCache) -> FlatCache:
    """For a joined cache of one row."""
    pairs = zip(cache.shared, cache.settled, strict=True)
    return _cache_with(cache.seen, [ops.concatenate(list(a), axis=GROWING_AXIS) for a in pairs])


def _cache_with(seen: np.ndarray, *tensors: Sequence[Tensor]) -> FlatCache:
    return FlatCache(seen.shape[GROWING_AXIS], seen.sum(GROWING_AXIS, "int32"), seen, *tensors)
