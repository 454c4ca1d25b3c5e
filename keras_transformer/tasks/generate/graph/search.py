"""The search of a whole request in one graph, in which a shared beginning is read once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_transformer.backend.basics import GROWING_AXIS, Tensor
from keras_transformer.backend.loops import while_loop
from keras_transformer.decoding.config import NO_TOKEN, DecodingConfig
from keras_transformer.decoding.loop import decoding_loop
from keras_transformer.decoding.step import SearchResult, Start
from keras_transformer.machine import MOST_LANES
from keras_transformer.models.continuation import Read, read_in_parts, read_padded, step_of
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.models.stack import Cache, rewound
from keras_transformer.tasks.generate.graph.batches import in_order, next_batch, next_group
from keras_transformer.tasks.generate.keras_engine import COLDEST

# From each row's new ids and its `starts_text` to whether its text holds a stop string
StopTest = Callable[[tf.RaggedTensor, Tensor], Tensor]


class Settings(NamedTuple):
    """Each has a value for each row."""

    limits: Tensor  # A row whose limit is 0 is not read.
    temperature: Tensor  # 0 is greedy.
    top_p: Tensor
    seeds: Tensor
    starts_text: Tensor


class _Found(NamedTuple):
    """What the batches have given so far."""

    token_ids: Tensor
    owners: Tensor  # The row of each token
    scores: Tensor  # For each row of the request


def continued(
    model: LanguageModel,
    prompts: tf.RaggedTensor,
    settings: Settings,
    config: DecodingConfig,
    context_length: int,
    holds_stop: StopTest | None,
) -> tuple[tf.RaggedTensor, Tensor]:
    """Each row's new ids before any end token, and a score that is NaN if a logit was.

    `config` is one that samples. Each row brings its own limit, temperature and top-p.
    """
    weights = [(weight, tf.identity(weight.value)) for weight in model.weights]
    # Batches overlap only in a loop without stateful ops, and reading a variable is one.
    with keras.StatelessScope(weights):
        found = _Search(model, prompts, settings, config, context_length, holds_stop).of_request()
    owners, rows = found.owners, tf.size(settings.limits)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, rows)
    token_ids = tf.gather(found.token_ids, tf.argsort(owners, stable=True))
    return tf.RaggedTensor.from_row_lengths(token_ids, counts, validate=False), found.scores


class _Search:
    def __init__(
        self,
        model: LanguageModel,
        prompts: tf.RaggedTensor,
        settings: Settings,
        config: DecodingConfig,
        context_length: int,
        holds_stop: StopTest | None,
    ) -> None:
        self.model, self.prompts, self.settings, self.config = model, prompts, settings, config
        self.context_length, self.holds_stop = context_length, holds_stop
        self.lengths, self.empty_cache = prompts.row_lengths(), model.init_cache(1)
        self.drafts = config.drafts and "seen" in self.empty_cache  # Performer cannot rewind.
        # A trace that knows that it gets one token of one row has far fewer ops.
        self.read_any, self.read_one = _reader(model, None), _reader(model, 1)

    def of_request(self) -> _Found:
        def next_of(state: tuple[Tensor, _Found]) -> tuple[Tensor, _Found]:
            rows, found = state
            limits = tf.gather(self.settings.limits, rows)
            beginning, has_it = next_group(tf.gather(self.prompts, rows), limits)
            found = self._of_group(tf.boolean_mask(rows, has_it), beginning, found)
            return tf.boolean_mask(rows, ~has_it), found

        none = tf.zeros([0], tf.int32)
        nothing = _Found(none, none, tf.zeros_like(self.lengths, tf.float32))
        first = (in_order(self.lengths, self.settings.limits), nothing)
        return while_loop(_has_rows, next_of, first, resizable=True)[1]

    def _of_group(self, rows: Tensor, beginning: Tensor, found: _Found) -> _Found:
        cache = self._read(beginning[None], self.empty_cache, 0)

        def next_of(state: tuple[Tensor, _Found]) -> tuple[Tensor, _Found]:
            rows, found = state
            batch = next_batch(rows, self.lengths, self.settings.limits, self.context_length)
            token_ids, scores = self._of_batch(batch, cache, tf.size(beginning))
            has_ended = tf.cumsum(tf.cast(self.config.is_end(token_ids), tf.int32), 1) > 0
            is_kept = (token_ids > NO_TOKEN) & ~has_ended
            owners = tf.broadcast_to(batch[:, None], tf.shape(token_ids))
            return rows[tf.size(batch) :], _Found(
                tf.concat([found.token_ids, tf.boolean_mask(token_ids, is_kept)], 0),
                tf.concat([found.owners, tf.boolean_mask(owners, is_kept)], 0),
                tf.tensor_scatter_nd_update(found.scores, batch[:, None], scores),
            )

        return while_loop(_has_rows, next_of, (rows, found), resizable=True, lanes=MOST_LANES)[1]

    def _of_batch(self, rows: Tensor, cache: Cache, shared: Tensor) -> SearchResult:
        """The cache has one row, with the `shared` first tokens of each prompt."""
        lengths = tf.gather(self.lengths, rows)[:, None]
        places = tf.range(-tf.reduce_max(lengths), 0) + lengths  # Below 0 in the padding
        starts = tf.gather(self.prompts.row_starts(), rows)[:, None]
        prompt = tf.gather(self.prompts.values, starts + tf.maximum(places, 0))
        # In the cache, the padding comes after the shared tokens. It takes no position there.
        unread = tf.where(places < shared, NO_TOKEN, prompt)[:, shared:-1]
        cache = tf.nest.map_structure(lambda each: tf.gather(each, tf.zeros_like(rows)), cache)
        settings = Settings(*(tf.gather(each, rows) for each in self.settings))
        batch = (
            tf.where(places < 0, NO_TOKEN, prompt),
            self._read(unread, cache, shared),
            settings,
        )
        if not self.drafts:
            return self._decode(*batch)

        def alone() -> SearchResult:  # Drafts serve a single row, and the loop must know of that.
            return self._decode(*tf.nest.map_structure(_as_one_row, batch))

        return tf.cond(tf.size(rows) > 1, lambda: self._decode(*batch), alone)

    def _read(self, token_ids: Tensor, cache: Cache, index: Tensor) -> Cache:
        return read_in_parts(self.read_any, token_ids, cache, index)

    def _decode(self, prompt: Tensor, cache: Cache, settings: Settings) -> SearchResult:
        """The prompts are padded on the left, and the cache has all but their last tokens."""

        def read(token_ids: Tensor, cache: Cache, index: Tensor) -> tuple[Tensor, Cache]:
            reader = self.read_one if token_ids.shape == (1, 1) else self.read_any
            return reader(token_ids, cache, index)

        def has_stopped(new: Tensor) -> Tensor:
            assert self.holds_stop
            counts = tf.reduce_sum(tf.cast(new > NO_TOKEN, tf.int32), 1)
            values = tf.boolean_mask(new, new > NO_TOKEN)
            token_ids = tf.RaggedTensor.from_row_lengths(values, counts, validate=False)
            return self.holds_stop(token_ids, settings.starts_text)

        step, last = step_of(self.model, read, prompt.shape[0] != 1), tf.shape(prompt)[1] - 1
        return decoding_loop(
            Start(step, prompt[:, -1], cache, last, {"prompt": prompt}, cache_grows=True),
            _with_settings(self.config, settings),
            settings.seeds,
            settings.limits,
            rewound if self.drafts else None,
            has_stopped if self.holds_stop else None,
        )


def _reader(model: LanguageModel, size: int | None) -> Read:
    """`read_padded` of (size, size) ids, as one function that all who read such ids call.

    TensorFlow would copy it into each of those loops, and then take minutes to optimise them.
    """

    def spec_of(part: Tensor) -> tf.TensorSpec:
        sizes = {0: size, GROWING_AXIS: None}
        return tf.TensorSpec([sizes.get(*each) for each in enumerate(part.shape)], part.dtype)

    cache = tf.nest.map_structure(spec_of, model.init_cache(1))
    return tf.function(
        functools.partial(read_padded, model),
        input_signature=[tf.TensorSpec([size, size], tf.int32), cache, tf.TensorSpec([], tf.int32)],
        autograph=False,
        experimental_attributes={"_noinline": True},
    )


def _has_rows(state: tuple[Tensor, Any]) -> Tensor:
    return tf.size(state[0]) > 0


def _as_one_row(tensor: Tensor) -> Tensor:
    return tf.ensure_shape(tensor, [1, *tensor.shape[1:]])


def _with_settings(config: DecodingConfig, settings: Settings) -> DecodingConfig:
    """A greedy row draws among one token. At a `top_p` of 1, rounding must cut none."""
    temperature, top_p = settings.temperature[:, None], settings.top_p[:, None]
    is_greedy = tf.equal(temperature, 0)
    return dataclasses.replace(
        config,
        max_new_tokens=tf.reduce_max(settings.limits),
        temperature=tf.where(is_greedy, 1.0, tf.maximum(temperature, COLDEST)),
        top_p=tf.where(is_greedy, 1e-30, tf.where(top_p < 1, top_p, 2.0)),
        all_greedy=tf.reduce_all(is_greedy),
        pad_token_id=NO_TOKEN,
    )
