"""One step of beam search: from the beams and their next logits to the next beams."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.tensors import indices, take_per_row
from keras_transformer.decoding.rules import IMPOSSIBLE, Given, Rules, adjusted
from keras_transformer.decoding.step import SearchResult
from keras_transformer.decoding.top_k import wide_top_k


class Beams(NamedTuple):
    """The state of a search. Every tensor starts with the batch axis."""

    last_ids: Tensor  # (batch, beams)
    alive: SearchResult  # (batch, beams, length) ids and their log-probabilities
    finished: SearchResult  # The same, best first, and divided by the length penalty
    limits: Tensor  # (batch,): the most tokens, the end token included
    done: Tensor  # (batch,)
    given: Given


def length_divisor(length: Any, length_penalty: float) -> Tensor:
    """((5 + n) / 6) ^ alpha, from Wu et al. (2016), which the paper uses with alpha = 0.6."""
    return ops.power((5 + ops.cast(length, "float32")) / 6, length_penalty)


def first_beams(
    start_ids: Tensor, limits: Tensor, max_length: Any, given: Given, rules: Rules
) -> Beams:
    """One live beam for each of the (batch,) start ids."""
    batch, num_beams = ops.shape(start_ids)[0], rules.options.num_beams
    token_ids = ops.full((batch, num_beams, max_length), rules.pad_token_id, "int32")
    nothing = ops.full((batch, num_beams), IMPOSSIBLE, "float32")
    return Beams(
        last_ids=ops.tile(start_ids[:, None], (1, num_beams)),
        alive=SearchResult(token_ids, ops.where(ops.arange(num_beams) > 0, nothing, 0.0)),
        finished=SearchResult(token_ids, nothing),
        limits=limits,
        done=limits < 1,
        given=given,
    )


def update_beams(
    beams: Beams, logits: Tensor, position: Tensor, rules: Rules
) -> tuple[Beams, Tensor]:
    """Extends beams by float32 (batch * beams, vocabulary) logits of the token at `position`.

    Returns the new beams and, as (batch, beams), the old beam that each one continues.
    """
    count, length = rules.options.num_beams, position + 1
    gains, token_ids, end_gains, may_end = _best_tokens(beams, logits, position, rules)
    width = gains.shape[-1]
    totals = beams.alive.scores[:, :, None] + ops.reshape(gains, (-1, count, width))
    scores, picks = ops.top_k(ops.reshape(totals, (-1, count * width)), count)
    parents = ops.cast(picks, "int32") // width
    last_ids = take_per_row(ops.reshape(token_ids, (-1, count * width)), picks)
    here = ops.equal(indices(ops.shape(beams.alive.token_ids)[2]), position)
    history = take_per_row(beams.alive.token_ids, parents)
    alive = SearchResult(ops.where(here, last_ids[:, :, None], history), scores)

    # A beam ends if that is among the best moves of its sentence, so one beam is greedy search.
    at_limit = (length >= beams.limits)[:, None]
    endings = beams.alive.scores + end_gains
    allowed = ops.where(may_end, endings, IMPOSSIBLE)
    bar = ops.top_k(ops.concatenate([scores, allowed], axis=1), count)[0][:, -1:]
    accepted = ops.logical_and(allowed >= bar, allowed > IMPOSSIBLE)
    accepted = ops.logical_or(accepted, at_limit) if rules.force_end else accepted
    ended_ids = ops.where(here, rules.end_token_id or 0, beams.alive.token_ids)
    arrivals = [SearchResult(ended_ids, ops.where(accepted, endings, IMPOSSIBLE))]
    if not rules.force_end:
        arrivals.append(SearchResult(alive.token_ids, ops.where(at_limit, scores, IMPOSSIBLE)))

    divisor = length_divisor(length, rules.options.length_penalty)
    finished = _keep_best(beams, arrivals, divisor)
    settled = ops.logical_and(
        finished.scores[:, -1] > IMPOSSIBLE, finished.scores[:, 0] >= scores[:, 0] / divisor
    )
    done = ops.logical_or(beams.done, ops.logical_or(settled, at_limit[:, 0]))
    return Beams(last_ids, alive, finished, beams.limits, done, beams.given), parents


def _best_tokens(beams: Beams, logits: Tensor, position: Tensor, rules: Rules) -> tuple:
    """Each row's best ways to go on, as gains and ids; the gain of ending, and whether it may."""
    count, size, end = rules.options.num_beams, logits.shape[-1], rules.end_token_id
    output = ops.reshape(beams.alive.token_ids, (ops.shape(logits)[0], -1))
    given = {name: ops.repeat(ids, count, axis=0) for name, ids in beams.given.items()}
    gains, bars = adjusted(logits, output, position, given, rules)
    ending = np.where(np.arange(size) == end, IMPOSSIBLE, 0).astype("float32")
    best_gains, token_ids = wide_top_k(gains + ops.add(bars, ending), min(count, size))
    may_end = ops.logical_and(bars[:, end or 0] > IMPOSSIBLE / 2, position >= rules.min_tokens)
    end_gains = gains[:, 0] + IMPOSSIBLE if end is None else gains[:, end]
    may_end = ops.broadcast_to(may_end, ops.shape(end_gains))
    return best_gains, token_ids, *(ops.reshape(each, (-1, count)) for each in (end_gains, may_end))


def _keep_best(beams: Beams, arrivals: list[SearchResult], divisor: Tensor) -> SearchResult:
    """Merges newly ended beams into the finished ones of the sentences that are not yet done."""
    scores = ops.concatenate([arrival.scores for arrival in arrivals], axis=1)
    real = ops.logical_and(scores > IMPOSSIBLE / 2, ops.logical_not(beams.done)[:, None])
    scores = ops.where(real, scores / divisor, 2 * IMPOSSIBLE)
    scores, picks = ops.top_k(
        ops.concatenate([beams.finished.scores, scores], axis=1), beams.last_ids.shape[1]
    )
    token_ids = ops.concatenate([each.token_ids for each in (beams.finished, *arrivals)], axis=1)
    return SearchResult(take_per_row(token_ids, picks), scores)
