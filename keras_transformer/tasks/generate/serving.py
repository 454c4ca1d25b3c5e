"""What a generator's SavedModel serves. Its signatures differ only in how they get their ids."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.decoding.config import MAX_NEW_TOKENS, MAX_PROMPT_TOKENS
from keras_transformer.errors import InputError
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.options.generation import HOTTEST, SEEDS
from keras_transformer.tasks.generate.chat import ChatTemplate
from keras_transformer.tasks.generate.generator import Generator
from keras_transformer.tasks.generate.graph import probes
from keras_transformer.tasks.generate.graph.conversations import questions, read_conversations
from keras_transformer.tasks.generate.graph.search import Settings, continued
from keras_transformer.tasks.generate.graph.template import GraphTemplate, Prompts
from keras_transformer.tasks.generate.graph.text import OutputText, copies, plain_prompts
from keras_transformer.tasks.generate.keras_engine import decoding_config
from keras_transformer.tasks.task import Signature
from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer
from keras_transformer.tokenizers.vocabulary import MAX_CHARACTERS_PER_TOKEN

# The settings that `export` may change. A row is greedy, or brings its temperature, top-p and seed.
OPTIONS = "max_new_tokens repetition_penalty no_repeat_ngram_size top_k stop draft".split()
_ROW_OPTIONS = {"max_new_tokens": "int32", "temperature": "float32", "top_p": "float32"}
_ROW_OPTIONS |= {"seed": "int64"}
_WARM_UP = {"messages": json.dumps([{"role": "user", "content": "A short question?"}])}

Encoder = Callable[[Tensor], Prompts]


def signatures(
    task: Generator, model: LanguageModel, tokenizer: GraphJsonTokenizer, *, chat: bool = True
) -> dict[str, Signature]:
    writer = _Writer(task, model, tokenizer)

    def plain(texts: Tensor) -> Prompts:
        return Prompts(plain_prompts(tokenizer, texts), tf.equal(texts, ""), tf.zeros_like(texts))

    def signature(encode: Encoder, name: str, options: dict[str, str]) -> Signature:
        write = writer.by_row if options else writer.greedily
        return Signature(functools.partial(write, encode), {name: "string"} | options, _WARM_UP)

    question, conversation = _chat_encoders(task.chat_template, tokenizer, chat)
    served = {
        "serving_default": signature(question or plain, "text", {}),
        "generate": signature(plain, "prompt", _ROW_OPTIONS),
    }
    if conversation:
        served["chat"] = signature(conversation, "messages", {})
        served["generate_chat"] = signature(conversation, "messages", _ROW_OPTIONS)
    return served


def _chat_encoders(
    template: ChatTemplate | None, tokenizer: GraphJsonTokenizer, chat: bool
) -> tuple[Encoder | None, Encoder | None]:
    """For a message from the user, and with `chat` for a JSON list of messages."""
    if template is None:
        return None, None
    if not chat:
        graph = _template_for_questions(template, tokenizer)
        return lambda texts: graph.encode(questions(texts)), None
    try:
        encode = _traced_once(probes.for_conversations(template, tokenizer).encode)
    except InputError as error:
        _template_for_questions(template, tokenizer)  # If this fails too, the advice is another.
        raise InputError(
            f"A SavedModel cannot reproduce this chat template on conversations. {error} With "
            "`chat=False` it serves single messages and plain prompts."
        ) from None
    keys = probes.refused_keys(template)
    conversation = _traced_once(lambda texts: encode(read_conversations(texts, *keys)))
    return lambda texts: encode(questions(texts)), conversation


def _template_for_questions(template: ChatTemplate, tokenizer: GraphJsonTokenizer) -> GraphTemplate:
    try:
        return probes.for_questions(template, tokenizer)
    except InputError as error:
        raise InputError(
            f"A SavedModel cannot reproduce this chat template. {error} Serve the model from "
            "Python."
        ) from None


class _Writer:
    """From texts, and a function that gives their ids, to a signature's outputs."""

    def __init__(
        self, task: Generator, model: LanguageModel, tokenizer: GraphJsonTokenizer
    ) -> None:
        self._model, self._context = model, task.context_length
        self._limit, self._start = task.options.max_new_tokens, task.tokenizer.special_ids.start
        self._text = OutputText(tokenizer, task.options.stop)
        ends = (*task.end_token_ids, *self._text.stop_ids)
        sampling = dataclasses.replace(task.options, temperature=1.0)
        self._config = decoding_config(sampling, ends, model)
        self._write = _traced_once(self._written)

    def greedily(self, encode: Encoder, texts: Tensor) -> dict[str, Tensor]:
        values = (self._limit, 0.0, 1.0, tf.constant(0, tf.int64))
        return self.by_row(encode, texts, *(tf.fill(tf.shape(texts), each) for each in values))

    def by_row(
        self,
        encode: Encoder,
        texts: Tensor,
        limits: Tensor,
        temperature: Tensor,
        top_p: Tensor,
        seeds: Tensor,
    ) -> dict[str, Tensor]:
        """A row that has an `error` costs no step of the model."""
        demands = {  # NaN meets none.
            f"max_new_tokens must be from 1 to {MAX_NEW_TOKENS}.": (
                (limits >= 1) & (limits <= MAX_NEW_TOKENS)
            ),
            f"temperature must be at least 0 and below {HOTTEST}.": (
                (temperature >= 0) & (temperature < HOTTEST)
            ),
            "top_p must be above 0 and at most 1.": (top_p > 0) & (top_p <= 1),
            f"seed must be from 0 to {SEEDS - 1}.": (seeds >= 0) & (seeds < SEEDS),
        }
        error = tf.zeros_like(texts)
        for message, is_met in demands.items():
            error = tf.where(is_met, error, message)
        prompts, starts_text, refusal = self._prompts(encode, texts)
        error = tf.where(tf.equal(refusal, ""), error, refusal)
        # The last new token is never read, so it needs no place in the context.
        limits = tf.minimum(limits, self._context + 1 - prompts.row_lengths())
        limits = tf.where(tf.equal(error, ""), limits, 0)
        settings = Settings(limits, temperature, top_p, tf.cast(seeds, tf.int32), starts_text)
        completion, finished, scores = self._write(prompts, settings)
        error = tf.where(tf.math.is_nan(scores), "The model's logits hold NaN.", error)
        return {"completion": completion, "finished": finished, "error": error}

    def _prompts(self, encode: Encoder, texts: Tensor) -> Prompts:
        """With an error for each that is too long, and the start token for one without tokens."""
        most = min(self._context, MAX_PROMPT_TOKENS)
        sizes = tf.strings.length(texts, unit="UTF8_CHAR")
        is_huge = sizes > most * MAX_CHARACTERS_PER_TOKEN  # Too slow to count
        token_ids, starts_text, errors = encode(tf.where(is_huge, "", texts))
        lengths = token_ids.row_lengths()
        found = tf.where(
            is_huge,
            tf.strings.as_string(sizes) + " characters",
            tf.strings.as_string(lengths) + " tokens",
        )
        limit = (
            "the model's context holds" if most == self._context else "a SavedModel reads at most"
        )
        message = "The prompt has " + found + f", but {limit} {most} tokens."
        token_ids = tf.concat([copies([self._start], tf.equal(lengths, 0)), token_ids], 1)
        return Prompts(
            token_ids, starts_text, tf.where(is_huge | (lengths > most), message, errors)
        )

    def _written(self, prompts: tf.RaggedTensor, settings: Settings) -> tuple[Tensor, ...]:
        """Each row's text, whether it ended before its limit, and its score."""
        holds_stop = self._text.holds_stop if self._text.has_stops else None
        token_ids, scores = continued(
            self._model, prompts, settings, self._config, self._context, holds_stop
        )
        completion, was_cut = self._text.before_stop(token_ids, settings.starts_text)
        return completion, was_cut | (token_ids.row_lengths() < settings.limits), scores


def _traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """All signatures then call one graph. The arguments are nests of vectors, or of ragged rows."""

    def of_any_length(value: Any) -> tf.TypeSpec:
        if isinstance(value, tf.RaggedTensor):
            return tf.RaggedTensorSpec([None, None], value.dtype, 1, value.row_splits.dtype)
        return tf.TensorSpec([None], value.dtype)

    graph = tf.function(lambda arguments: function(*arguments), autograph=False)

    def call(*arguments: Any) -> Any:
        return graph.get_concrete_function(tf.nest.map_structure(of_any_length, arguments))(
            arguments
        )

    return call
