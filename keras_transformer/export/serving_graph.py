"""The TensorFlow graph from text to text, and its warm-up record."""

from pathlib import Path

import tensorflow as tf
import tensorflow_text

from keras_transformer.backend import Tensor
from keras_transformer.data.encoded_pairs import MAX_CHARACTERS_PER_TOKEN
from keras_transformer.inference import SEARCH_BUDGET
from keras_transformer.model_folder import portable_copy
from keras_transformer.token_ids import END_ID
from keras_transformer.translator import NO_TRANSLATION, Translator

_SPACE = r"[\s\p{Z}\x{0B}\x{1C}-\x{1F}\x{85}]"  # What Python's `strip` removes


class _Server:
    def __init__(self, translator: Translator) -> None:
        self.translator = translator
        self.model = portable_copy(translator.model)
        self.tokenizer = tensorflow_text.SentencepieceTokenizer(translator.tokenizer.model_proto)

    def serve(self, text: Tensor) -> dict[str, Tensor]:
        """TF Serving merges clients' requests, so a bad row gets an `error` and fails nothing."""
        limit = self.translator.max_input_tokens
        is_utf8 = tf.equal(tf.strings.unicode_transcode(text, "UTF-8", "UTF-8"), text)
        text = tf.where(is_utf8, text, "")
        is_huge = tf.strings.length(text, unit="UTF8_CHAR") > limit * MAX_CHARACTERS_PER_TOKEN
        text = tf.where(is_huge, "", text)
        text = tf.where(tf.strings.regex_full_match(text, f"{_SPACE}*"), "", text)
        sources = self.tokenizer.tokenize(text)
        lengths = tf.cast(sources.row_lengths(), tf.int32)
        is_long = is_huge | (lengths > limit)
        too_long = f"The text is longer than the limit of {limit} tokens."
        error = tf.where(is_utf8, tf.where(is_long, too_long, ""), "The text is not valid UTF-8.")
        translation, score = self._translate(sources, tf.where(is_long, 0, lengths))
        vanished = tf.equal(translation, "") & tf.not_equal(text, "") & ~is_long
        translation = tf.where(vanished, NO_TRANSLATION, translation)
        return {"translation": translation, "score": score, "error": error}

    def _translate(self, sources: tf.RaggedTensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Translates the rows whose length is not 0, in the batches that `Translator` makes."""
        order = tf.argsort(lengths, stable=True)
        widths = tf.gather(lengths, order) + 1
        budget = SEARCH_BUDGET // self.translator.num_beams

        def next_batch(start: Tensor, texts: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            candidates = widths[start : start + budget]
            fitting = candidates * tf.range(1, tf.size(candidates) + 1) <= budget
            stop = start + tf.maximum(tf.reduce_sum(tf.cast(fitting, tf.int32)), 1)
            rows = order[start:stop]
            width = widths[stop - 1]
            token_ids = tf.gather(sources, rows).to_tensor(shape=[stop - start, width])
            ends = tf.one_hot(widths[start:stop] - 1, width, END_ID, 0)
            new_texts, new_scores = self._search(tf.ensure_shape(token_ids + ends, [None, None]))
            return (
                stop,
                tf.tensor_scatter_nd_update(texts, rows[:, None], new_texts),
                tf.tensor_scatter_nd_update(scores, rows[:, None], new_scores),
            )

        empty_rows = tf.reduce_sum(tf.cast(tf.equal(lengths, 0), tf.int32))
        start = (empty_rows, tf.zeros_like(lengths, tf.string), tf.zeros_like(lengths, tf.float32))
        _, texts, scores = tf.while_loop(
            lambda start, *_: start < tf.size(lengths), next_batch, start, parallel_iterations=1
        )
        return texts, scores

    def _search(self, source_ids: Tensor) -> tuple[Tensor, Tensor]:
        token_ids, scores = self.model.search(
            source_ids,
            num_beams=self.translator.num_beams,
            length_penalty=self.translator.length_penalty,
            suppressed_token_ids=self.translator._suppressed_token_ids,
        )
        best = token_ids[:, 0]
        texts = self.tokenizer.detokenize(tf.ragged.boolean_mask(best, best > END_ID))
        return tf.strings.regex_replace(texts, f"^{_SPACE}+|{_SPACE}+$", ""), scores[:, 0]


def write_saved_model(translator: Translator, folder: Path) -> None:
    server = _Server(translator)
    root = tf.Module()
    # TF Serving's loader finds only variables that are tracked as TensorFlow's own.
    root.weights = [variable.value for variable in server.model.weights]
    root.tokenizer = server.tokenizer
    signature = [tf.TensorSpec([None], tf.string, name="text")]
    root.serve = tf.function(server.serve, input_signature=signature, autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), {"serving_default": root.serve}, options)

    extras = folder / "assets.extra"
    extras.mkdir()
    with tf.io.TFRecordWriter(str(extras / "tf_serving_warmup_requests")) as writer:
        writer.write(_prediction_log(["A short sentence to warm up with."]))


def _prediction_log(texts: list[str]) -> bytes:
    """A `tensorflow.serving.PredictionLog`. Four nested fields do not justify gRPC stubs."""

    def field(number: int, content: bytes) -> bytes:
        assert len(content) < 128, "A longer length would need a second byte."
        return bytes([number << 3 | 2, len(content)]) + content

    model_spec = field(3, b"serving_default")
    text_input = field(1, b"text") + field(2, tf.make_tensor_proto(texts).SerializeToString())
    request = field(1, model_spec) + field(2, text_input)
    return field(6, field(1, request))  # predict_log.request
