"""From a plain prompt to its ids, and from new ids to their text, as `Completion` gives it."""

from collections.abc import Sequence

import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import InputError
from keras_transformer.tasks.generate.prompts import controls_in, start_of_text
from keras_transformer.tokenizers.graph import patterns
from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer
from keras_transformer.tokenizers.graph.strings import contains, replace


def plain_prompts(tokenizer: GraphJsonTokenizer, texts: Tensor) -> tf.RaggedTensor:
    """As `plain_prompt_ids`."""
    token_ids, start = tokenizer.encode(texts, controls=True), start_of_text(tokenizer.python)
    if not start:
        return token_ids
    first = token_ids[:, : len(start)].to_tensor(-1, shape=[None, len(start)])
    return tf.concat([copies(start, tf.reduce_any(tf.not_equal(first, start), 1)), token_ids], 1)


def copies(token_ids: list[int], flags: Tensor) -> tf.RaggedTensor:
    """These ids in each row whose flag is True, and none in the others."""
    places = tf.ragged.range(tf.cast(flags, tf.int32) * len(token_ids), row_splits_dtype=tf.int32)
    return tf.gather(tf.constant(token_ids, tf.int32), places)


class OutputText:
    """Its methods take each row's new ids, and whether those start a text.

    Attributes:
        stop_ids: The control tokens among the stop strings. The search takes them as end tokens.
        has_stops: Whether there are any others.
    """

    def __init__(self, tokenizer: GraphJsonTokenizer, stops: Sequence[str]) -> None:
        controls = controls_in(tokenizer.python, stops)
        for stop in set(stops) - set(controls.values()):
            if any(control in stop for control in controls.values()):
                raise InputError(
                    f"In a SavedModel, a string of `stop` is text or one control token, but "
                    f"{stop!r:.80} is more. Give the control token alone."
                )
        self._tokenizer, self._stop = tokenizer, "|".join(map(patterns.literal, stops))
        self.stop_ids, self.has_stops = tuple(controls), bool(stops)

    def holds_stop(self, token_ids: tf.RaggedTensor, starts_text: Tensor) -> Tensor:
        """A last character that is not whole yet does not count."""
        texts = replace(self._whole(token_ids, starts_text), r"\x{fffd}+\z", "")
        return contains(texts, self._stop)

    def before_stop(self, token_ids: tf.RaggedTensor, starts_text: Tensor) -> tuple[Tensor, Tensor]:
        """Each text up to its first stop string, and whether it had one."""
        if not self.has_stops:
            return self._whole(token_ids, starts_text), tf.zeros_like(starts_text)
        whole = self._whole(self._through_first_stop(token_ids, starts_text), starts_text)
        return replace(whole, f"(?s)(?:{self._stop}).*", ""), contains(whole, self._stop)

    def _through_first_stop(
        self, token_ids: tf.RaggedTensor, starts_text: Tensor
    ) -> tf.RaggedTensor:
        """A draft may run on past a stop string, and complete another that began earlier."""

        def first(counts: Tensor) -> tf.RaggedTensor:
            starts = token_ids.row_starts()
            places = tf.ragged.range(starts, starts + counts, row_splits_dtype=tf.int32)
            return tf.gather(token_ids.values, places)

        def shortened(counts: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            is_late = self.holds_stop(first(counts - 1), starts_text)
            return counts - tf.cast(is_late, tf.int32), tf.reduce_any(is_late)

        begun = (token_ids.row_lengths(), True)
        shapes = (tf.TensorShape([None]), tf.TensorShape([]))
        return first(tf.while_loop(lambda _, goes_on: goes_on, shortened, begun, shapes)[0])

    def _whole(self, token_ids: tf.RaggedTensor, starts_text: Tensor) -> Tensor:
        """Ids that go on with a text are decoded after others, to keep their space."""
        python = self._tokenizer.python
        (lead,) = python.encode(["a"])
        # `decode` would stop at the tokenizer's end token, which need not be one of the task's.
        token_ids = tf.ragged.boolean_mask(token_ids, token_ids != python.special_ids.end)
        texts = self._tokenizer.decode(tf.concat([copies(lead, ~starts_text), token_ids], 1))
        skipped = tf.where(starts_text, 0, len(python.decode([lead])[0].encode()))
        return tf.strings.substr(texts, skipped, tf.strings.length(texts))
