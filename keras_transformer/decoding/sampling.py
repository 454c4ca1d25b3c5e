"""Searches that follow one continuation a row: greedy search and sampling."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.compiling import no_gradients
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.tensors import indices, softmax, take_per_row
from keras_transformer.decoding.rules import NO_TOKEN, Rules, adjusted
from keras_transformer.decoding.step import SearchResult, Start, Step, read_prompt
from keras_transformer_runtime.errors import InputError, check_at_least, check_positive
from keras_transformer_runtime.options import takes
from keras_transformer_runtime.search_options import SearchOptions

_NOT_FOR_ONE_ROW = ("num_beams", "length_penalty", "target_prefix")


@takes(SearchOptions, without=_NOT_FOR_ONE_ROW)
def greedy_search(
    step: Step,
    prompt: Tensor,
    cache: Any,
    *,
    max_new_tokens: int,
    end_token_id: int | None = None,
    **options: Any,
) -> SearchResult:
    """Continues each prompt with the likeliest token, again and again.

    Args:
        step: `step(token_ids, cache, index) -> (logits, cache)`. It gets (rows, n) ids that start
            at position `index`, and returns (rows, n, vocabulary) logits.
        prompt: (batch, length) token ids.
        cache: Any nest of tensors whose first axis is the batch. Their shapes must not change.
        max_new_tokens: The most tokens to add.
        end_token_id: The token that finishes a row, if there is one.

    Returns:
        `token_ids` (batch, max_new_tokens), and their log-probability as `scores` (batch,).
    """
    rules = Rules(SearchOptions(**options), end_token_id)
    with no_gradients():
        return follow(read_prompt(step, prompt, cache, max_new_tokens), rules, likeliest)


@takes(SearchOptions, without=_NOT_FOR_ONE_ROW)
def sample(
    step: Step,
    prompt: Tensor,
    cache: Any,
    *,
    max_new_tokens: int,
    end_token_id: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | keras.random.SeedGenerator | None = None,
    **options: Any,
) -> SearchResult:
    """Like `greedy_search`, but draws each token at random.

    Logits are divided by `temperature`, cut to the `top_k` likeliest tokens, and then to the
    fewest that hold `top_p` of what is left. The same `seed` gives the same tokens on one backend.
    `scores` are the log-probabilities before those three.
    """
    rules, sampler = (
        Rules(SearchOptions(**options), end_token_id),
        Sampler(temperature, top_k, top_p),
    )
    with no_gradients():
        start = read_prompt(step, prompt, cache, max_new_tokens)
        draws = draw(max_new_tokens, ops.shape(prompt)[0], seed)
        return follow(start, rules, sampler.choosing_by(draws))


def likeliest(log_probabilities: Tensor, position: Tensor) -> Tensor:
    return ops.argmax(log_probabilities, axis=-1)


def draw(max_new_tokens: int, batch: Any, seed: Any) -> Tensor:
    """All of a search's random numbers, so that its loop has no random state to carry."""
    return keras.random.uniform((max_new_tokens, batch), dtype="float32", seed=seed)


@dataclasses.dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        check_positive(temperature=self.temperature, top_p=self.top_p)
        check_at_least(1, top_k=self.top_k)
        if self.top_p is not None and self.top_p > 1:
            raise InputError(f"`top_p` must be at most 1, but is {self.top_p}.")

    def choosing_by(self, draws: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        def choose(log_probabilities: Tensor, position: Tensor) -> Tensor:
            size = log_probabilities.shape[-1]
            ranked, token_ids = ops.top_k(log_probabilities, min(self.top_k or size, size))
            shares = softmax(ranked / self.temperature)
            if self.top_p is not None:
                shares = ops.where(ops.cumsum(shares, axis=-1) - shares < self.top_p, shares, 0.0)
            bounds = ops.cumsum(shares, axis=-1)
            point = ops.take(draws, position, axis=0)[:, None] * bounds[:, -1:]
            rank = ops.sum(ops.cast(bounds < point, "int32"), axis=-1, keepdims=True)
            return take_per_row(token_ids, rank)[:, 0]

        return choose


class _Progress(NamedTuple):
    position: Tensor  # ()
    last_ids: Tensor  # (batch,)
    done: Tensor  # (batch,)
    result: SearchResult
    cache: Any


def follow(start: Start, rules: Rules, choose: Callable[[Tensor, Tensor], Tensor]) -> SearchResult:
    """Lets `choose` pick each row's next token, from (rows, vocabulary) log-probabilities."""
    batch, length = ops.shape(start.last_ids)[0], start.max_new_tokens
    end = NO_TOKEN if rules.end_token_id is None else rules.end_token_id

    def unfinished(now: _Progress) -> Tensor:
        return ops.logical_and(now.position < length, ops.logical_not(ops.all(now.done)))

    def advance(now: _Progress) -> _Progress:
        token_ids, scores = now.result
        logits, cache = start.next_logits(now.last_ids, now.cache, now.position)
        gains, bars = adjusted(logits, token_ids, now.position, start.given, rules)
        chosen = ops.cast(choose(gains + bars, now.position), "int32")
        here = ops.logical_and(ops.equal(indices(length), now.position), ~now.done[:, None])
        result = SearchResult(
            ops.where(here, chosen[:, None], token_ids),
            scores + ops.where(now.done, 0.0, take_per_row(gains, chosen[:, None])[:, 0]),
        )
        done = ops.logical_or(now.done, ops.equal(chosen, end))
        return _Progress(now.position + 1, chosen, done, result, cache)

    empty = SearchResult(
        ops.full((batch, length), rules.pad_token_id, "int32"), ops.zeros((batch,), "float32")
    )
    none_done = ops.zeros((batch,), "bool")
    first = _Progress(ops.zeros((), "int32"), start.last_ids, none_done, empty, start.cache)
    return while_loop(unfinished, advance, first, resizable=start.cache_grows).result
