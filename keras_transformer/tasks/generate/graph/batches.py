"""How a request's rows are grouped by the beginning that they share, and then cut into batches.

Costs are counted in tokens of a prompt that could be read in the same time.
"""

import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.tasks.generate.scheduler import BATCH_SLOTS, FEWEST_SLOTS
from keras_transformer.tokenizers.graph.strings import count_by_row
from keras_transformer.tokenizers.graph.vectors import places_of

_COST_OF_A_PASS = 32  # Each pass of the model reads all its weights, however few tokens it has.
_HIGHEST_COST_OF_A_BATCH = 1024  # Most outputs end well before a high limit.


def in_order(lengths: Tensor, limits: Tensor) -> Tensor:
    """The rows that may add a token: the highest limits first, and of those the longest."""
    order = places_of(limits > 0)
    for key in (lengths, _bounds(limits)):
        order = tf.gather(order, tf.argsort(-tf.gather(key, order), stable=True))
    return order


def next_group(prompts: tf.RaggedTensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The ids of the beginning that saves most by being read once, and which rows have it.

    If none is worth it, the beginning is empty and all rows have it.
    """
    heads = prompts[:, :-1]  # The first step reads a prompt's last token, for its logits.
    token_ids, rows = heads.values, heads.value_rowids()
    starts = tf.gather(heads.row_starts(), rows)
    lengths = tf.range(tf.size(token_ids)) - starts + 1  # Of the beginning that each token ends

    # A beginning's key is the sum of a hash of each of its tokens with its place.
    placed = tf.cast(lengths, tf.int64) * 2**32 + tf.cast(token_ids, tf.int64)
    hashes = tf.strings.to_hash_bucket_fast(tf.strings.as_string(placed), 2**36)
    keys = tf.cumsum(hashes) - tf.gather(tf.cumsum(hashes, exclusive=True), starts)
    unique = tf.unique_with_counts(keys)
    sharers = tf.gather(unique.count, unique.idx)

    # The rows that lack the beginning need a batch of their own.
    apart = tf.where(sharers < tf.size(limits), _cost_of_a_batch(tf.reduce_max(limits)), 0)
    savings = (sharers - 1) * lengths - _COST_OF_A_PASS - apart
    end = tf.argmax(tf.concat([[0], savings], 0), output_type=tf.int32)
    length = tf.concat([[0], lengths], 0)[end]
    beginning = token_ids[end - length : end]

    # The ids decide, since two beginnings may have one key.
    expected = tf.gather(tf.concat([beginning, [-1]], 0), tf.minimum(lengths - 1, length))
    agreeing = count_by_row(tf.equal(token_ids, expected), rows, limits)
    return beginning, tf.equal(agreeing, tf.cast(length, tf.int64))


def next_batch(rows: Tensor, lengths: Tensor, limits: Tensor, context_length: int) -> Tensor:
    """The first few of these rows, which are `in_order`. The others have a value for all rows."""
    width, limit = lengths[rows[0]], limits[rows[0]]
    bound = _bounds(limit[None])[0]
    rows = rows[: tf.maximum(BATCH_SLOTS // tf.maximum(width + bound, FEWEST_SLOTS), 1)]
    lengths, limits = tf.gather(lengths, rows), tf.gather(limits, rows)
    fits = tf.equal(_bounds(limits), bound)
    fits &= width + limits - 1 <= context_length  # No step may take the longest past the context.
    fits &= tf.cumsum(width - lengths) <= _cost_of_a_batch(limit)  # This is the padding.
    return rows[: tf.reduce_sum(tf.math.cumprod(tf.cast(fits, tf.int32)))]


def _bounds(limits: Tensor) -> Tensor:
    """A batch runs to its highest limit, so only limits below the same power of two share one."""
    powers = 2 ** tf.range(18)
    return tf.gather(powers, tf.searchsorted(powers, limits))


def _cost_of_a_batch(limit: Tensor) -> Tensor:
    return tf.minimum(_COST_OF_A_PASS * (limit + 1), _HIGHEST_COST_OF_A_BATCH)
