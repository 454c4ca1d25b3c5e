"""One step of beam search: from the beams and their next logits to the next beams."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_transformer.backend import Tensor, take_per_row
from keras_transformer.decoding.step import SearchResult
from keras_transformer.decoding.top_k import wide_top_k
from keras_transformer.errors import check_at_least, check_number

# The score of a beam that does not exist. Finite, so that sums and ratios stay numbers.
IMPOSSIBLE = -1e30


@dataclasses.dataclass(frozen=True)
class BeamRules:
    """What a search may do. With `force_end`, the last token within the limit is the end token."""

    num_beams: int
    length_penalty: float
    end_token_id: int | None
    min_tokens: int = 0
    force_end: bool = False
    suppressed_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_at_least(1, num_beams=self.num_beams)
        check_number(0, length_penalty=self.length_penalty)


class Beams(NamedTuple):
    """The state of a search. Every tensor starts with the batch axis."""

    last_ids: Tensor  # (batch, beams)
    alive: SearchResult  # (batch, beams, length) ids and their log-probabilities
    finished: SearchResult  # The same, best first, and divided by the length penalty
    limits: Tensor  # (batch,): the most tokens, the end token included
    done: Tensor  # (batch,)


def length_divisor(length: Any, length_penalty: float) -> Tensor:
    """((5 + n) / 6) ^ alpha, from Wu et al. (2016), which the paper uses with alpha = 0.6."""
    return ops.power((5 + ops.cast(length, "float32")) / 6, length_penalty)


def first_beams(start_ids: Tensor, limits: Tensor, max_length: Any, num_beams: int) -> Beams:
    """One live beam for each of the (batch,) start ids."""
    batch = ops.shape(start_ids)[0]
    token_ids = ops.zeros((batch, num_beams, max_length), "int32")
    nothing = ops.full((batch, num_beams), IMPOSSIBLE, "float32")
    return Beams(
        last_ids=ops.tile(start_ids[:, None], (1, num_beams)),
        alive=SearchResult(token_ids, ops.where(ops.arange(num_beams) > 0, nothing, 0.0)),
        finished=SearchResult(token_ids, nothing),
        limits=limits,
        done=limits < 1,
    )


def update_beams(
    beams: Beams, logits: Tensor, position: Tensor, rules: BeamRules
) -> tuple[Beams, Tensor]:
    """Extends beams by float32 (batch * beams, vocabulary) logits of the token at `position`.

    Returns the new beams and, as (batch, beams), the old beam that each one continues.
    """
    count, length = rules.num_beams, position + 1
    gains, token_ids, end_gains = _best_tokens(logits, rules)
    width = gains.shape[-1]
    totals = beams.alive.scores[:, :, None] + ops.reshape(gains, (-1, count, width))
    scores, picks = ops.top_k(ops.reshape(totals, (-1, count * width)), count)
    parents = ops.cast(picks, "int32") // width
    last_ids = take_per_row(ops.reshape(token_ids, (-1, count * width)), picks)
    here = ops.equal(ops.arange(ops.shape(beams.alive.token_ids)[2], dtype="int32"), position)
    history = take_per_row(beams.alive.token_ids, parents)
    alive = SearchResult(ops.where(here, last_ids[:, :, None], history), scores)

    # A beam ends if that is among the best moves of its sentence, so one beam is greedy search.
    at_limit = (length >= beams.limits)[:, None]
    endings = beams.alive.scores + ops.reshape(end_gains, (-1, count))
    endings = ops.where(position >= rules.min_tokens, endings, IMPOSSIBLE)
    bar = ops.top_k(ops.concatenate([scores, endings], axis=1), count)[0][:, -1:]
    accepted = ops.logical_or(endings >= bar, at_limit) if rules.force_end else endings >= bar
    ended_ids = ops.where(here, rules.end_token_id or 0, beams.alive.token_ids)
    arrivals = [SearchResult(ended_ids, ops.where(accepted, endings, IMPOSSIBLE))]
    if not rules.force_end:
        arrivals.append(SearchResult(alive.token_ids, ops.where(at_limit, scores, IMPOSSIBLE)))

    divisor = length_divisor(length, rules.length_penalty)
    finished = _keep_best(beams, arrivals, divisor)
    settled = ops.logical_and(
        finished.scores[:, -1] > IMPOSSIBLE, finished.scores[:, 0] >= scores[:, 0] / divisor
    )
    done = ops.logical_or(beams.done, ops.logical_or(settled, at_limit[:, 0]))
    return Beams(last_ids, alive, finished, beams.limits, done), parents


def _best_tokens(logits: Tensor, rules: BeamRules) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best ways to go on, as log-probabilities and ids, and that of ending."""
    log_probabilities = ops.log_softmax(logits)
    size = logits.shape[-1]
    barred = np.zeros(size, "float32")
    barred[list(rules.suppressed_token_ids)] = IMPOSSIBLE
    if rules.end_token_id is None:
        end_gains = ops.full_like(logits[:, 0], IMPOSSIBLE)
    else:
        end_gains = log_probabilities[:, rules.end_token_id]
        barred[rules.end_token_id] = IMPOSSIBLE
    gains, token_ids = wide_top_k(ops.add(log_probabilities, barred), min(rules.num_beams, size))
    return gains, token_ids, end_gains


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
