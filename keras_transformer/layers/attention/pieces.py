"""Cached keys or values in three pieces, so that a step of a large batch copies few of them."""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend.basics import BACKEND, GROWING_AXIS, Index, Tensor
from keras_transformer.backend.compiling import traced_once
from keras_transformer.backend.tensors import per_head


class Pieces(NamedTuple):
    """They stand for one (batch, heads, slots, size) tensor, whose slots they hold in order."""

    shared: Tensor  # It has one row, which serves all.
    settled: Tensor
    recent: Tensor  # It alone grows.

    @property
    def dtype(self) -> Any:
        return self.recent.dtype


def times_keys(query: Tensor, key: Tensor | Pieces) -> Tensor:
    """Each head's Q Kᵀ: (batch, heads, queries, slots)."""
    if isinstance(key, Pieces):
        return _times_key_pieces(query, key)
    return per_head(query, key, transpose=True)


def times_values(weights: Tensor, value: Tensor | Pieces) -> Tensor:
    """Each head's weighted sum of the values: (batch, heads, queries, size)."""
    if isinstance(value, Pieces):
        return _times_value_pieces(weights, value)
    return per_head(weights, value)


@traced_once
def _times_key_pieces(query: Tensor, key: Pieces) -> Tensor:
    batch, heads, queries, size = ops.shape(query)
    query = ops.reshape(query, (batch, key.shared.shape[1], -1, size))  # Heads that share keys
    own = [_times_own(query, each, queries, transpose=True) for each in (key.settled, key.recent)]
    scores = ops.concatenate([_times_shared(query, key.shared, transpose=True), *own], axis=-1)
    return ops.reshape(scores, (batch, heads, queries, -1))


@traced_once
def _times_value_pieces(weights: Tensor, value: Pieces) -> Tensor:
    (batch, heads, queries, slots), (_, groups, _, size) = ops.shape(weights), value.shared.shape
    weights = ops.reshape(weights, (batch, groups, -1, slots))
    settled_from = ops.shape(value.shared)[GROWING_AXIS]
    recent_from = settled_from + ops.shape(value.settled)[GROWING_AXIS]
    total = (
        _times_shared(weights[:, :, :, :settled_from], value.shared)
        + _times_own(weights[:, :, :, settled_from:recent_from], value.settled, queries)
        + _times_own(weights[:, :, :, recent_from:], value.recent, queries)
    )
    return ops.reshape(total, (batch, heads, queries, size))


def _times_own(left: Tensor, own: Tensor, queries: Index, transpose: bool = False) -> Tensor:
    """In a step, each head gets its own product: for several rows TensorFlow would copy `own`."""
    if BACKEND != "tensorflow":
        return per_head(left, own, transpose=transpose)
    batch, groups, rows, inner = ops.shape(left)
    products = ops.where(ops.equal(queries, 1), rows, 1)
    left = ops.reshape(left, (batch, groups, products, rows // products, inner))
    product = per_head(left, ops.expand_dims(own, 2), transpose=transpose)
    return ops.reshape(product, (batch, groups, rows, ops.shape(product)[4]))


def _times_shared(left: Tensor, shared: Tensor, transpose: bool = False) -> Tensor:
    """All rows go one below the other, so that `shared` is read once."""
    batch, heads, queries, inner = ops.shape(left)
    stacked = ops.reshape(ops.transpose(left, (1, 0, 2, 3)), (1, heads, batch * queries, inner))
    product = per_head(stacked, shared, transpose=transpose)
    outer = ops.shape(shared)[GROWING_AXIS if transpose else 3]
    return ops.transpose(ops.reshape(product, (heads, batch, queries, outer)), (1, 0, 2, 3))
