"""What a `TokenizerLayer` runs: from whatever it is called with to padded rows of ids."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import InputError
from keras_transformer.tokenizers.graph.forms import graph_tokenizer
from keras_transformer.tokenizers.vocabulary import Vocabulary, without_surrogates

# In tokens. No model reads so many, and the characters that they allow still fit into an int32.
_NO_LIMIT = 2**24


class PaddedTokenizer(tf.Module):
    """`TokenizerLayer` explains the arguments and the outputs."""

    def __init__(self, tokenizer: Vocabulary, max_length: int | None, is_fixed: bool) -> None:
        super().__init__()
        self._python, self._limit = tokenizer, min(max_length or _NO_LIMIT, _NO_LIMIT)
        self._length = max_length if is_fixed else None
        # The tables must outlive any function that is being traced.
        with tf.init_scope(), tf.device("/CPU:0"):
            self.ragged = graph_tokenizer(tokenizer)
        self.output_dtypes(has_pairs=False)

    def output_dtypes(self, *, has_pairs: bool) -> dict[str, str]:
        """By name. Python's tokenizer refuses a `max_length` that its special tokens would fill."""
        (probe,) = self._python.tokenize(
            ["a"], ["a"] if has_pairs else None, max_length=self._limit
        )
        segments = {"segment_ids": "int32"} if has_pairs or any(probe.segments) else {}
        return {"token_ids": "int32", "padding_mask": "bool"} | segments

    @tf.autograph.experimental.do_not_convert  # `Dataset.map` would rewrite the whole tokenizer.
    def __call__(self, texts: Tensor, pairs: Tensor | None) -> dict[str, Tensor]:
        names = self.output_dtypes(has_pairs=pairs is not None)
        with tf.device("/CPU:0"):  # Or else a GPU would get the numeric ops between those on text.
            sides = [_as_vector(side) for side in (texts, pairs) if side is not None]
            message = "`texts` and `pairs` must have as many rows."
            check = tf.debugging.assert_equal(tf.size(sides[0]), tf.size(sides[-1]), message)
            with tf.control_dependencies([check]):
                sides = [tf.identity(side) for side in sides]
            ids, segments, _ = self.ragged.tokenize(*sides, max_length=self._limit)
            lengths = tf.cast(ids.row_lengths(), tf.int32)
            # A model needs one column, even of a batch that has no tokens.
            width = self._length or tf.maximum(tf.reduce_max(lengths), 1)
            shape = [None, self._length]
            is_real = tf.ensure_shape(tf.sequence_mask(lengths, width), shape)

            def padded(rows: tf.RaggedTensor, filler: int) -> Tensor:
                values = tf.scatter_nd(tf.where(is_real), rows.values, tf.shape(is_real, tf.int64))
                return tf.ensure_shape(tf.where(is_real, values, filler), shape)

            outputs = {
                "token_ids": padded(ids, self._python.special_ids.pad),
                "padding_mask": is_real,
                "segment_ids": padded(segments, 0),
            }
            return {name: outputs[name] if texts.shape.rank else outputs[name][0] for name in names}


def _as_vector(texts: Tensor) -> Tensor:
    """With U+FFFD for bytes that are not UTF-8."""
    texts = tf.squeeze(texts, 1) if texts.shape.rank == 2 else tf.reshape(texts, [-1])
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")


@tf.autograph.experimental.do_not_convert
def sides_of(texts: Any, pairs: Any) -> list[Tensor]:
    """The texts, and their pairs if there are any. Each is (), (batch,) or (batch, 1)."""
    if pairs is None and _is_pair(texts):
        texts, pairs = texts
    if pairs is None:
        return [_strings("texts", texts)]
    texts, pairs = _strings("texts", texts), _strings("pairs", pairs)
    if not tf.TensorShape(texts.shape[:1]).is_compatible_with(pairs.shape[:1]):
        raise InputError(
            f"`texts` of shape {tuple(texts.shape)} and `pairs` of shape {tuple(pairs.shape)} "
            "must have as many rows."
        )
    return [texts, pairs]


def _is_pair(value: Any) -> bool:
    """Two Python strings are a batch, and a list of two Python lists is a batch of two rows."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    if any(isinstance(side, str | bytes) for side in value):
        return False
    return isinstance(value, tuple) or all(hasattr(side, "shape") for side in value)


def _strings(name: str, value: Any) -> Tensor:
    if isinstance(value, tf.RaggedTensor | Mapping):
        raise InputError(f"`{name}` must be strings, but is a {type(value).__name__}.")
    if not (tf.is_tensor(value) or keras.backend.is_keras_tensor(value)):
        cells = np.asarray(value, object)
        value = tf.constant([_encoded(name, cell) for cell in cells.flat], tf.string, cells.shape)
    if (dtype := tf.as_dtype(value.dtype)) != tf.string:
        raise InputError(
            f"`{name}` must be strings, but has the dtype {dtype.name}. A model's input for them "
            'is keras.Input((), dtype="string").'
        )
    shape = tf.TensorShape(value.shape)
    if shape.rank is None or not shape[1:].is_compatible_with([1] * (shape.rank > 1)):
        raise InputError(
            f"`{name}` must have shape (batch,) or (batch, 1), but has {shape}. Give pairs as "
            "layer(texts, pairs)."
        )
    return value


def _encoded(name: str, cell: object) -> bytes:
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        raise InputError(f"`{name}` must be strings, but holds {cell!r:.80}.")
    return without_surrogates(cell).encode()
