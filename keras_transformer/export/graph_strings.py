"""String operations on vectors, with TensorFlow's core ops only."""

import tensorflow as tf

from keras_transformer.backend import Tensor

CUT = "\x01"  # Control characters are free to use: the input has lost its own.


def replace(texts: Tensor, pattern: str, rewrite: str) -> Tensor:
    return tf.strings.regex_replace(texts, pattern, rewrite)


def matches(texts: Tensor, pattern: str) -> Tensor:
    return tf.strings.regex_full_match(texts, f"(?s:{pattern})")


def cut_round(texts: Tensor, pattern: str) -> tuple[tf.RaggedTensor, Tensor]:
    """Each text's parts, in which matches and what lies between them alternate; and which match."""
    parts = tf.strings.split(replace(texts, pattern, f"{CUT}\\0{CUT}"), CUT)
    return parts, tf.equal(places_in_rows(parts.value_rowids()) % 2, 1)


def places_in_rows(row_ids: Tensor) -> Tensor:
    """0, 1, 2, ... within each run of ascending row ids."""
    starts = tf.searchsorted(row_ids, row_ids, out_type=tf.int64)
    return tf.range(tf.size(row_ids, tf.int64)) - starts


def joined(values: Tensor, row_ids: Tensor, like: Tensor) -> Tensor:
    """A text for each of `like`'s rows, from its values in their order."""
    return tf.strings.unsorted_segment_join(values, row_ids, tf.size(like, tf.int64))


def count_by_row(flags: Tensor, row_ids: Tensor, like: Tensor) -> Tensor:
    return tf.math.unsorted_segment_sum(tf.cast(flags, tf.int64), row_ids, tf.size(like))


def with_values_at(values: Tensor, flags: Tensor, new: Tensor) -> Tensor:
    """Puts `new`, in order, where the flags are True."""
    padded = tf.concat([new, [""]], 0)
    return tf.where(
        flags, tf.gather(padded, tf.cumsum(tf.cast(flags, tf.int32), exclusive=True)), values
    )
