"""Searches that follow one continuation a row: greedy search and sampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend import Tensor, softmax, take_per_row, while_loop
from keras_transformer.decoding.step import SearchResult, Step, next_logits, read_prompt
from keras_transformer.errors import InputError, check_at_least, check_positive


def greedy_search(
    step: Step, prompt: Tensor, cache: Any, *, max_new_tokens: int, end_token_id: int | None = None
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
    return _follow(
        step, prompt, cache, max_new_tokens, end_token_id, lambda logits, _: ops.argmax(logits, -1)
    )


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
) -> SearchResult:
    """Like `greedy_search`, but draws each token at random.

    Logits are divided by `temperature`, cut to the `top_k` likeliest tokens, and then to the
    fewest that hold `top_p` of what is left. The same `seed` gives the same tokens on one backend.
    `scores` are the model's own log-probabilities.
    """
    check_positive(temperature=temperature, top_p=top_p)
    check_at_least(1, top_k=top_k)
    if top_p is not None and top_p > 1:
        raise InputError(f"`top_p` must be at most 1, but is {top_p}.")
    check_at_least(1, max_new_tokens=max_new_tokens)
    # Drawn before the loop, which then has no random state to carry.
    draws = keras.random.uniform((max_new_tokens, ops.shape(prompt)[0]), dtype="float32", seed=seed)

    def choose(logits: Tensor, position: Tensor) -> Tensor:
        size = logits.shape[-1]
        ranked, token_ids = ops.top_k(logits / temperature, min(top_k or size, size))
        shares = softmax(ranked)
        if top_p is not None:
            shares = ops.where(ops.cumsum(shares, axis=-1) - shares < top_p, shares, 0.0)
        bounds = ops.cumsum(shares, axis=-1)
        point = ops.take(draws, position, axis=0)[:, None] * bounds[:, -1:]
        rank = ops.sum(ops.cast(bounds < point, "int32"), axis=-1, keepdims=True)
        return take_per_row(token_ids, rank)[:, 0]

    return _follow(step, prompt, cache, max_new_tokens, end_token_id, choose)


class _Progress(NamedTuple):
    position: Tensor  # ()
    last_ids: Tensor  # (batch,)
    done: Tensor  # (batch,)
    result: SearchResult
    cache: Any


def _follow(
    step: Step,
    prompt: Tensor,
    cache: Any,
    max_new_tokens: int,
    end_token_id: int | None,
    choose: Callable[[Tensor, Tensor], Tensor],
) -> SearchResult:
    check_at_least(1, max_new_tokens=max_new_tokens)
    last_ids, cache, offset = read_prompt(step, prompt, cache)
    batch = ops.shape(last_ids)[0]

    def unfinished(now: _Progress) -> Tensor:
        return ops.logical_and(now.position < max_new_tokens, ops.logical_not(ops.all(now.done)))

    def advance(now: _Progress) -> _Progress:
        logits, cache = next_logits(step, now.last_ids, now.cache, offset + now.position)
        chosen = ops.cast(choose(logits, now.position), "int32")
        gain = take_per_row(ops.log_softmax(logits), chosen[:, None])[:, 0]
        here = ops.equal(ops.arange(max_new_tokens, dtype="int32"), now.position)
        result = SearchResult(
            ops.where(here, ops.where(now.done, 0, chosen)[:, None], now.result.token_ids),
            now.result.scores + ops.where(now.done, 0.0, gain),
        )
        ended = ops.equal(chosen, -1 if end_token_id is None else end_token_id)
        return _Progress(now.position + 1, chosen, ops.logical_or(now.done, ended), result, cache)

    empty = SearchResult(
        ops.zeros((batch, max_new_tokens), "int32"), ops.zeros((batch,), "float32")
    )
    start = _Progress(ops.zeros((), "int32"), last_ids, ops.zeros((batch,), "bool"), empty, cache)
    return while_loop(unfinished, advance, start).result
