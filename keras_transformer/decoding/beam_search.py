"""The loops round the beam update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend import Tensor, take_rows, while_loop
from keras_transformer.decoding.beam_update import (
    IMPOSSIBLE,
    BeamRules,
    Beams,
    first_beams,
    update_beams,
)
from keras_transformer.decoding.step import SearchResult, Step, next_logits, read_prompt
from keras_transformer.errors import check_at_least

# Dropping finished sentences copies the cache, so it waits until one in so many is done.
_DROP_AT_ONE_IN = 8


def beam_search(
    step: Step,
    prompt: Tensor,
    cache: Any,
    *,
    max_new_tokens: int,
    end_token_id: int | None = None,
    num_beams: int = 4,
    length_penalty: float = 0.6,
) -> SearchResult:
    """Finds likely continuations of each prompt. The first arguments are `greedy_search`'s.

    `cache` has one row a prompt. It is repeated and reordered here, so after the prompt `step`
    sees batch * num_beams rows.

    Returns:
        `token_ids` (batch, num_beams, max_new_tokens), best first, and `scores` (batch, num_beams):
        log-probability / ((5 + tokens) / 6) ^ length_penalty, or -inf where there is no such beam.
    """
    check_at_least(1, max_new_tokens=max_new_tokens)
    rules = BeamRules(num_beams, length_penalty, end_token_id)
    start_ids, cache, offset = read_prompt(step, prompt, cache)
    first_rows = ops.arange(ops.shape(start_ids)[0], dtype="int32")[:, None] * num_beams

    def step_beams(token_ids: Tensor, cache: Any, position: Tensor) -> tuple[Tensor, Any]:
        return next_logits(step, ops.reshape(token_ids, (-1,)), cache, offset + position)

    def reorder(cache: Any, parents: Tensor) -> Any:
        return _select(cache, ops.reshape(first_rows + parents, (-1,)))

    beams = first_beams(
        start_ids, ops.full_like(start_ids, max_new_tokens), max_new_tokens, num_beams
    )
    cache = keras.tree.map_structure(lambda tensor: ops.repeat(tensor, num_beams, axis=0), cache)
    return run_beams(step_beams, reorder, beams, cache, rules, resizable=False)


class _Search(NamedTuple):
    position: Tensor
    beams: Beams
    cache: Any


def run_beams(
    step: Callable[[Tensor, Any, Tensor], tuple[Tensor, Any]],
    reorder: Callable[[Any, Tensor], Any],
    beams: Beams,
    cache: Any,
    rules: BeamRules,
    *,
    resizable: bool,
) -> SearchResult:
    """Runs a search to its end.

    Args:
        step: From (batch, beams) ids, cache and position to (batch * beams, vocabulary) logits
            and the cache.
        reorder: Makes the cache follow (batch, beams) parent beams.
        beams: From `first_beams`.
        cache: A nest of tensors.
        rules: The options of the search.
        resizable: Let the cache grow, and drop finished sentences from its first axis.
            XLA allows neither.
    """

    def advance(now: _Search) -> _Search:
        logits, cache = step(now.beams.last_ids, now.cache, now.position)
        beams, parents = update_beams(now.beams, logits, now.position, rules)
        return _Search(now.position + 1, beams, reorder(cache, parents))

    start = _Search(ops.zeros((), "int32"), beams, cache)
    if resizable:
        token_ids, scores = _run_shrinking(advance, start)
    else:
        end = while_loop(lambda now: ops.logical_not(ops.all(now.beams.done)), advance, start)
        token_ids, scores = end.beams.finished
    return SearchResult(token_ids, ops.where(scores > IMPOSSIBLE, scores, float("-inf")))


def _run_shrinking(advance: Callable[[_Search], _Search], start: _Search) -> SearchResult:
    def few_are_done(now: _Search) -> Tensor:
        done = ops.sum(ops.cast(now.beams.done, "int32"))
        return done * _DROP_AT_ONE_IN < ops.shape(now.beams.done)[0]

    def run_and_drop(state: tuple) -> tuple:
        now, rows, results = state
        now = while_loop(few_are_done, advance, now, resizable=True)
        results = keras.tree.map_structure(
            lambda old, new: ops.scatter_update(old, rows[:, None], new),
            results,
            now.beams.finished,
        )
        left = ops.cast(ops.nonzero(ops.logical_not(now.beams.done))[0], "int32")
        beams, cache, rows = _select((now.beams, now.cache, rows), left)
        return _Search(now.position, beams, cache), rows, results

    rows = ops.arange(ops.shape(start.beams.done)[0], dtype="int32")
    state = (start, rows, start.beams.finished)
    return while_loop(
        lambda state: ops.shape(state[1])[0] > 0, run_and_drop, state, resizable=True
    )[2]


def _select(nest: Any, rows: Tensor) -> Any:
    return keras.tree.map_structure(lambda tensor: take_rows(tensor, rows), nest)
