"""The TensorFlow graph from text to text, and its warm-up record."""

from pathlib import Path

import keras
import tensorflow as tf
import tensorflow_text

from keras_transformer.backend import Tensor
from keras_transformer.backend.hardware import MOST_LANES
from keras_transformer.models.copies import portable
from keras_transformer.translation.runner import SEARCH_BUDGET
from keras_transformer.translation.translator import NO_TRANSLATION, Translator
from keras_transformer_runtime.search_options import MAX_EXTRA_TOKENS, SearchOptions
from keras_transformer_runtime.vocabulary import MAX_CHARACTERS_PER_TOKEN, suppressed_ids

_SPACE = r"[\s\p{Z}\x{0B}\x{1C}-\x{1F}\x{85}]"  # What Python's `strip` removes
_FEWEST_ROWS_TO_SPLIT_OFF = 4  # A request is halved, so that a second core has work.


class _Server:
    def __init__(self, translator: Translator, search: SearchOptions) -> None:
        self.translator, self.search = translator, search
        self.model, vocabulary = portable(translator.model), translator.tokenizer
        self.ids = vocabulary.special_ids
        (self.prefix,) = vocabulary.encode([search.target_prefix], target=True)
        self.tokenizer = self.detokenizer = tensorflow_text.SentencepieceTokenizer(
            vocabulary.model_proto
        )
        if vocabulary.target_model_proto:
            self.detokenizer = tensorflow_text.SentencepieceTokenizer(vocabulary.target_model_proto)

    def serve(self, text: Tensor) -> dict[str, Tensor]:
        """TF Serving merges clients' requests, so a bad row gets an `error` and fails nothing."""
        limit = self.translator.max_input_tokens
        is_utf8 = tf.equal(tf.strings.unicode_transcode(text, "UTF-8", "UTF-8"), text)
        text = tf.where(is_utf8, text, "")
        is_huge = tf.strings.length(text, unit="UTF8_CHAR") > limit * MAX_CHARACTERS_PER_TOKEN
        text = tf.where(is_huge, "", text)
        text = tf.where(tf.strings.regex_full_match(text, f"{_SPACE}*"), "", text)
        tokens = self.tokenizer.tokenize(text)
        is_long = is_huge | (tokens.row_lengths() > limit)
        is_kept = tokens.with_values(tf.repeat(~is_long, tokens.row_lengths()))
        too_long = f"The text is longer than the limit of {limit} tokens."
        error = tf.where(is_utf8, tf.where(is_long, too_long, ""), "The text is not valid UTF-8.")
        translation, score = self._translate(tf.ragged.boolean_mask(tokens, is_kept))
        vanished = tf.equal(translation, "") & tf.not_equal(text, "") & ~is_long
        translation = tf.where(vanished, NO_TRANSLATION, translation)
        return {"translation": translation, "score": score, "error": error}

    def _translate(self, sources: tf.RaggedTensor) -> tuple[Tensor, Tensor]:
        """Translates the rows that have tokens, in batches of similar length."""
        lengths = tf.cast(sources.row_lengths(), tf.int32)
        order = tf.argsort(lengths, stable=True)
        widths = tf.gather(lengths, order) + 1
        widest = tf.maximum(tf.reduce_max(widths), 1)
        pad, end = self.ids.pad, self.ids.end
        source_ids = sources.to_tensor(pad, shape=[tf.size(lengths), widest])
        source_ids = tf.where(source_ids < self.model.vocabulary_size, source_ids, self.ids.unknown)
        source_ids += tf.one_hot(lengths, widest, end - pad, 0)
        longest = self.search.max_new_tokens or widest + MAX_EXTRA_TOKENS + len(self.prefix)
        half = tf.maximum((tf.size(lengths) + 1) // 2, _FEWEST_ROWS_TO_SPLIT_OFF)
        budget = tf.minimum(SEARCH_BUDGET // self.search.num_beams, half * widest)

        def next_batch(start: Tensor, outputs: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            candidates = widths[start : start + budget]  # The rule of `cut_by_budget`
            fitting = candidates * tf.range(1, tf.size(candidates) + 1) <= budget
            stop = start + tf.maximum(tf.reduce_sum(tf.cast(fitting, tf.int32)), 1)
            rows, width = order[start:stop], widths[stop - 1]
            new_outputs, new_scores = self._search(tf.gather(source_ids, rows)[:, :width])
            new_outputs = tf.pad(
                new_outputs, [(0, 0), (0, longest - tf.shape(new_outputs)[1])], constant_values=pad
            )
            return (
                stop,
                tf.tensor_scatter_nd_update(outputs, rows[:, None], new_outputs),
                tf.tensor_scatter_nd_update(scores, rows[:, None], new_scores),
            )

        empty_rows = tf.reduce_sum(tf.cast(tf.equal(lengths, 0), tf.int32))
        no_outputs = tf.fill([tf.size(lengths), longest], pad)
        values = [(weight, tf.identity(weight.value)) for weight in self.model.weights]
        # Batches overlap only in a loop without stateful ops: no variables, and no tokenizer.
        with keras.StatelessScope(values):
            _, outputs, scores = tf.while_loop(
                lambda start, *_: start < tf.size(lengths),
                next_batch,
                (empty_rows, no_outputs, tf.zeros_like(lengths, tf.float32)),
                parallel_iterations=MOST_LANES,
            )
        is_text = tf.not_equal(outputs, pad) & tf.not_equal(outputs, end)
        texts = self.detokenizer.detokenize(tf.ragged.boolean_mask(outputs, is_text))
        return tf.strings.regex_replace(texts, f"^{_SPACE}+|{_SPACE}+$", ""), scores

    def _search(self, source_ids: Tensor) -> tuple[Tensor, Tensor]:
        token_ids, scores = self.model.search(
            tf.ensure_shape(source_ids, [None, None]),
            prefix_token_ids=tf.constant([self.prefix]) if self.prefix else None,
            suppressed_token_ids=suppressed_ids(self.translator.tokenizer),
            **self.search.on_token_ids(),
        )
        return token_ids[:, 0], scores[:, 0]


def write_saved_model(translator: Translator, search: SearchOptions, folder: Path) -> None:
    server = _Server(translator, search)
    root = tf.Module()
    # TF Serving's loader finds only variables that are tracked as TensorFlow's own.
    root.weights = [variable.value for variable in server.model.variables]
    root.tokenizers = [server.tokenizer, server.detokenizer]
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
