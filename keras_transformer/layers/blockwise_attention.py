"""Exact attention in tiles, with memory linear in the length (after FlashAttention, Dao et al.).

Queries and keys are cut into blocks. Each round pairs every query block n with key block
n + offset, so it works on one diagonal of tiles and holds length x block size scores. The softmax
is kept as a running maximum and sum, and the backward pass computes the scores again. A sliding
window needs only the diagonals near the main one, which makes time linear as well.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import Tensor, take_rows, while_loop
from keras_transformer.layers.attention import MASKED, DistanceRules, attention_scores, transposed
from keras_transformer.layers.dropout import drop
from keras_transformer.layers.masks import all_of


class _Diagonal(NamedTuple):
    """One round's tiles. Every tensor starts with (query blocks, batch, heads)."""

    key_blocks: Tensor  # (query blocks,): the key block that each query block meets
    key: Tensor
    value: Tensor
    scores: Tensor
    seed: Tensor | None


def attend_blockwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    rules: DistanceRules,
    block_size: int,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """The outputs of `attend`, for (batch, heads, length, size) tensors.

    `masks` have four axes each and stay apart, so that a (batch, 1, 1, keys) mask is never
    spread over all queries.
    """
    query_count, key_count = ops.shape(query)[2], ops.shape(key)[2]
    size = _smaller(block_size, query_count + key_count)  # Short inputs need no wide padding.
    query_blocks, key_blocks = -(-query_count // size), -(-key_count // size)
    tiled_masks = [_tile_mask(mask, size, query_count, key_count) for mask in masks]

    first_offset, rounds = 0, key_blocks
    if rules.window:
        reach = -(-(rules.window - 1) // size)
        first_offset = -reach
        rounds = _smaller(reach + 1 if rules.causal else 2 * reach + 1, key_blocks)

    def diagonal(round_index: Tensor, query: Tensor, key: Tensor, value: Tensor) -> _Diagonal:
        rows = ops.arange(query_blocks, dtype="int32")
        columns = ops.mod(rows + first_offset + round_index, key_blocks)
        within = ops.arange(size, dtype="int32")
        key_positions = columns[:, None, None, None] * size + within
        real_keys = key_positions[..., None, :] < key_count  # The last block is padded.
        mask, bias = rules.apply(
            rows[:, None, None, None] * size + within,
            key_positions,
            all_of(real_keys, *(tiles(rows, columns) for tiles in tiled_masks)),
        )
        key, value = take_rows(key, columns), take_rows(value, columns)
        tile_seed = None
        if seed is not None:
            tile_seed = seed + ops.cast(ops.stack([round_index, 0 * round_index]), seed.dtype)
        return _Diagonal(columns, key, value, attention_scores(query, key, mask, bias), tile_seed)

    @ops.custom_gradient
    def attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Callable]:
        def tiles(round_index: Tensor) -> _Diagonal:
            return diagonal(round_index, query, key, value)

        outputs, log_sums = _forward(tiles, rounds, query, value.shape[-1], dropout)

        def gradient(*args: Tensor, upstream: Tensor | None = None) -> tuple[Tensor, ...]:
            upstream = args[0] if upstream is None else upstream
            inputs = (query, key, value)
            return _backward(tiles, rounds, inputs, outputs, log_sums, upstream, dropout)

        return ops.cast(outputs, value.dtype), gradient

    outputs = attention(*(_split_blocks(tensor, size) for tensor in (query, key, value)))
    batch, heads = ops.shape(query)[:2]
    shape = (batch, heads, query_blocks * size, value.shape[-1])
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


def _smaller(first: Any, second: Any) -> Any:
    both_known = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if both_known else ops.minimum(first, second)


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
