"""Exact attention in tiles, with memory linear in the length (after FlashAttention, Dao et al.).

Queries and keys are cut into blocks. Each round pairs every query block n with key block
n + offset, so it works on one diagonal of tiles and holds length x block size scores. The softmax
is kept as a running maximum and sum, and the backward pass computes the scores again. A sliding
window needs only the diagonals near the main one, which makes time linear as well.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.gradients import with_gradient
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.tensors import indices, smaller, take_rows, transposed
from keras_transformer.layers.attention.attention import attention_scores
from keras_transformer.layers.attention.dense import Dense
from keras_transformer.layers.attention.method import Context, separate_masks
from keras_transformer.layers.dropout import drop
from keras_transformer.layers.masks import MASKED, all_of
from keras_transformer.layers.relative_positions import alibi_bias, distances


class Blockwise(Dense):
    """What `attention_block_size` and `attention_window` choose.

    Returned scores and a bias are length by length anyway, so with them it attends densely.
    """

    def __init__(self, block_size: int, window: int | None = None) -> None:
        self.block_size = block_size
        self.window = window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        if context.attention_bias is not None:
            return super().attend(query, key, value, context)
        return _attend_in_tiles(self, query, key, value, context)

    def reaches(self, query_positions: Tensor, key_positions: Tensor) -> Tensor | None:
        if self.window is None:
            return None
        return ops.abs(distances(query_positions, key_positions)) < self.window


class _Diagonal(NamedTuple):
    """One round's tiles. Every tensor starts with (query blocks, batch, heads)."""

    key_blocks: Tensor  # (query blocks,): the key block that each query block meets
    key: Tensor
    value: Tensor
    scores: Tensor
    seed: Tensor | None


def _attend_in_tiles(
    method: Blockwise, query: Tensor, key: Tensor, value: Tensor, context: Context
) -> Tensor:
    query_count, key_count = ops.shape(query)[2], ops.shape(key)[2]
    size = smaller(method.block_size, query_count + key_count)  # Short inputs need little padding.
    query_blocks, key_blocks = -(-query_count // size), -(-key_count // size)
    # They stay apart, so that a (batch, 1, 1, keys) mask is never spread over all queries.
    masks = [_tile_mask(mask, size, query_count, key_count) for mask in separate_masks(context)]
    seed, dropout, heads = context.seed, context.dropout, query.shape[1]

    first_offset, rounds = 0, key_blocks
    if method.window:
        reach = -(-(method.window - 1) // size)
        first_offset = -reach
        rounds = smaller(reach + 1 if context.causal else 2 * reach + 1, key_blocks)

    def diagonal(round_index: Tensor, query: Tensor, key: Tensor, value: Tensor) -> _Diagonal:
        rows = indices(query_blocks)
        columns = ops.mod(rows + first_offset + round_index, key_blocks)
        query_index, key_index = (
            ops.reshape(blocks, (-1, 1, 1, 1)) * size + indices(size) for blocks in (rows, columns)
        )
        mask = all_of(
            ops.expand_dims(key_index, -2) < key_count,  # The last block is padded.
            distances(query_index, key_index) >= 0 if context.causal else None,
            method.reaches(query_index, key_index),
            *(tiles(rows, columns) for tiles in masks),
        )
        bias = tile_seed = None
        if context.alibi:
            key_positions = take_rows(_split_positions(context.key_positions, size), columns)
            behind = distances(_split_positions(context.query_positions, size), key_positions)
            bias = alibi_bias(heads, behind)
        if seed is not None:
            tile_seed = seed + ops.cast(ops.stack([round_index, 0 * round_index]), seed.dtype)
        key, value = take_rows(key, columns), take_rows(value, columns)
        return _Diagonal(columns, key, value, attention_scores(query, key, mask, bias), tile_seed)

    @with_gradient
    def attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Callable]:
        def tiles(round_index: Tensor) -> _Diagonal:
            return diagonal(round_index, query, key, value)

        outputs, log_sums = _forward(tiles, rounds, query, value.shape[-1], dropout)

        def gradient(upstream: Tensor) -> tuple[Tensor, ...]:
            inputs = (query, key, value)
            return _backward(tiles, rounds, inputs, outputs, log_sums, upstream, dropout)

        return ops.cast(outputs, value.dtype), gradient

    outputs = attention(*(_split_blocks(tensor, size) for tensor in (query, key, value)))
    shape = (ops.shape(query)[0], heads, query_blocks * size, value.shape[-1])
    return ops.reshape(ops.transpose(outputs, (1, 2, 0, 3, 4)), shape)[:, :, :query_count]


def _forward(
    tiles: Callable[[Tensor], _Diagonal], rounds: Any, query: Tensor, width: int, dropout: float
) -> tuple[Tensor, Tensor]:
    """The float32 outputs, and the log of each query's softmax denominator."""

    def add_diagonal(index: Tensor, top: Tensor, sums: Tensor, outputs: Tensor) -> tuple:
        tile = tiles(index)
        new_top = ops.maximum(top, ops.max(tile.scores, axis=-1, keepdims=True))
        weights, decay = ops.exp(tile.scores - new_top), ops.exp(top - new_top)
        kept = drop(ops.cast(weights, query.dtype), dropout, tile.seed)
        outputs = outputs * decay + ops.cast(ops.matmul(kept, tile.value), "float32")
        return new_top, sums * decay + ops.sum(weights, axis=-1, keepdims=True), outputs

    zeros = ops.zeros_like(query[..., :1], "float32")
    # A maximum that starts above MASKED gives masked keys a weight of exactly 0.
    start = (zeros + MASKED / 2, zeros, zeros * ops.zeros((width,), "float32"))
    top, sums, outputs = _repeat(rounds, add_diagonal, start)
    sums = ops.maximum(sums, 1.0)  # Only a query without keys sums to less.
    return outputs / sums, top + ops.log(sums)


def _backward(
    tiles: Callable[[Tensor], _Diagonal],
    rounds: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    outputs: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    dropout: float,
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value."""
    query, key, _ = inputs
    mean_pull = ops.sum(ops.cast(upstream, "float32") * outputs, axis=-1, keepdims=True)

    def add_diagonal(index: Tensor, d_query: Tensor, d_key: Tensor, d_value: Tensor) -> tuple:
        tile = tiles(index)

        def by_key_block(left: Tensor, right: Tensor) -> Tensor:
            product = ops.cast(ops.matmul(transposed(left), right), "float32")
            return ops.segment_sum(product, tile.key_blocks, num_segments=ops.shape(key)[0])

        weights = ops.exp(tile.scores - log_sums)
        pull = drop(ops.matmul(upstream, transposed(tile.value)), dropout, tile.seed)
        d_scores = ops.cast(weights * (ops.cast(pull, "float32") - mean_pull), query.dtype)
        kept = drop(ops.cast(weights, query.dtype), dropout, tile.seed)
        return (
            d_query + ops.cast(ops.matmul(d_scores, tile.key), "float32"),
            d_key + by_key_block(d_scores, query),
            d_value + by_key_block(kept, upstream),
        )

    start = tuple(ops.zeros_like(tensor, "float32") for tensor in inputs)
    d_query, d_key, d_value = _repeat(rounds, add_diagonal, start)
    scale = query.shape[-1] ** -0.5
    return tuple(ops.cast(d, query.dtype) for d in (d_query * scale, d_key * scale, d_value))


def _repeat(rounds: Any, update: Callable[..., tuple], start: tuple) -> tuple:
    return while_loop(
        lambda state: state[0] < rounds,
        lambda state: (state[0] + 1, update(state[0], *state[1])),
        (ops.zeros((), "int32"), start),
    )[1]


def _split_positions(positions: Tensor, size: Any) -> Tensor:
    """(batch, length) -> (blocks, batch, 1, size)."""
    return ops.squeeze(_split_blocks(ops.expand_dims(ops.expand_dims(positions, 1), 3), size), -1)


def _split_blocks(tensor: Tensor, size: Any) -> Tensor:
    """(batch, heads, length, width) -> (blocks, batch, heads, size, width), padded with zeros."""
    batch, heads, length, width = ops.shape(tensor)
    padded = ops.pad(tensor, [(0, 0), (0, 0), (0, -length % size), (0, 0)])
    blocks = ops.reshape(padded, (batch, heads, -(-length // size), size, width))
    return ops.transpose(blocks, (2, 0, 1, 3, 4))


def _tile_mask(
    mask: Tensor, size: Any, query_count: Any, key_count: Any
) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from block rows and columns, (n,) each, to (n, batch, heads, size, size) tiles.

    A mask that is the same for all queries, or for all keys, stays one high or one wide.
    """
    batch, heads = ops.shape(mask)[:2]
    queries, height = (1, 1) if mask.shape[2] == 1 else (query_count, size)
    keys, width = (1, 1) if mask.shape[3] == 1 else (key_count, size)
    mask = ops.broadcast_to(mask, (batch, heads, queries, keys))
    mask = ops.pad(mask, [(0, 0), (0, 0), (0, -queries % height), (0, -keys % width)])
    row_count, column_count = -(-queries // height), -(-keys // width)
    mask = ops.reshape(mask, (batch * heads, row_count, height, column_count, width))
    mask = ops.transpose(mask, (1, 3, 0, 2, 4))
    mask = ops.reshape(mask, (row_count * column_count, batch, heads, height, width))
    return lambda rows, columns: take_rows(
        mask, ops.mod(rows, row_count) * column_count + ops.mod(columns, column_count)
    )
