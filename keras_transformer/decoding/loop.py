"""Greedy search and sampling: one state and one step, which a graph's loop or Python drives."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend.basics import Index, Tensor
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.tensors import indices
from keras_transformer.decoding import drafts
from keras_transformer.decoding.config import NO_TOKEN, DecodingConfig
from keras_transformer.decoding.logits import next_tokens
from keras_transformer.decoding.step import SearchResult, Start


class State(NamedTuple):
    """All rows write in the same column. Whatever else a row needs is in its own entries."""

    token_ids: Tensor  # (rows, columns): the prompts and then the outputs, with NO_TOKEN round them
    last_ids: Tensor  # (rows,): those in column `index`
    counts: Tensor  # (rows,): how many tokens each has added
    limits: Tensor  # (rows,): how many it may add
    seeds: Tensor  # (rows,): with its count, a row's seed gives its next draw.
    scores: Tensor  # (rows,): the log-probability of its output
    done: Tensor  # (rows,)
    index: Tensor  # (): the last column that is written. After a step the cache has all before it.
    least_match: Tensor  # (): how long a match the next draft needs
    cache: Any = ()


class Driver(NamedTuple):
    """How the parts of a step run: inside one graph, or each as a program that Python calls.

    Attributes:
        read: `read(state, draft)` runs the model. It gives the cache and float32 logits: a row
            after each row's last token, and then one after each token of any draft.
        run: `run(part, state, *tensors)` gives `part(config, state, *tensors)`. No part looks at
            the cache.
        rewind: `rewind(cache, slots)` cuts the cache back. Without it there are no drafts.
    """

    read: Callable[[State, Tensor | None], tuple[Tensor, Any]]
    run: Callable[..., Any]
    rewind: Callable[[Any, Tensor], Any] | None


def first_state(token_ids: Tensor, index: Index, limits: Tensor, seeds: Tensor) -> State:
    """For prompts that end in column `index`, with room after them. The caller adds a cache."""
    rows = ops.shape(token_ids)[0]
    return State(
        token_ids=token_ids,
        last_ids=token_ids[:, index],
        counts=ops.zeros((rows,), "int32"),
        limits=limits,
        seeds=seeds,
        scores=ops.zeros((rows,), "float32"),
        done=ops.zeros((rows,), "bool"),
        index=ops.convert_to_tensor(index, "int32"),
        least_match=ops.convert_to_tensor(drafts.SHORTEST_MATCH, "int32"),
    )


def decoding_step(state: State, driver: Driver) -> State:
    """Runs the model once, and adds a token to each row. A row that is alone may gain several."""

    def one_token() -> State:
        logits, cache = driver.read(state, None)
        return driver.run(add_token, state, logits)._replace(cache=cache)

    # The rows of a batch share the reading of the weights already, which is all that a draft saves.
    if not (rewind := driver.rewind) or state.token_ids.shape[0] != 1:
        return one_token()
    draft = driver.run(propose_draft, state)

    def several_tokens() -> State:
        logits, cache = driver.read(state, draft)
        after = driver.run(add_draft, state, logits, draft)
        return after._replace(cache=rewind(cache, after.index))

    return ops.cond(ops.shape(draft)[0] > 0, several_tokens, one_token)


def decoding_loop(
    start: Start,
    config: DecodingConfig,
    seeds: Tensor | None = None,
    limits: Tensor | None = None,
    rewind: Callable[[Any, Tensor], Any] | None = None,
    has_stopped: Callable[[Tensor], Tensor] | None = None,
) -> SearchResult:
    """Takes steps until every row is done, as one loop in a graph.

    Sampling needs the (rows,) `seeds`. Any (rows,) `limits` are at most `config.max_new_tokens`.
    `has_stopped` ends rows by their (rows, length) new ids so far, which NO_TOKEN fills up.
    """

    def read(state: State, draft: Tensor | None) -> tuple[Tensor, Any]:
        if draft is None:
            return start.logits_after(state.last_ids, state.cache, state.index)
        token_ids = ops.concatenate([state.last_ids, draft])[None]
        logits, cache = start.step(token_ids, state.cache, state.index)
        return logits[0], cache

    def step(state: State) -> State:
        state = decoding_step(state, driver)
        if has_stopped is None:
            return state
        new = state.token_ids[:, start.last_index + 1 : state.index + 1]
        return state._replace(done=ops.logical_or(state.done, has_stopped(new)))

    driver = Driver(read, lambda part, *arguments: part(config, *arguments), rewind)
    zeros = ops.zeros_like(start.last_ids)
    limits = zeros + config.max_new_tokens if limits is None else limits
    seeds = zeros if seeds is None else seeds
    room = ops.full((ops.shape(zeros)[0], config.length), NO_TOKEN, "int32")
    token_ids = ops.concatenate([start.given["prompt"], room], axis=1)
    end = while_loop(
        lambda state: ops.logical_not(ops.all(state.done)),
        step,
        first_state(token_ids, start.last_index, limits, seeds)._replace(cache=start.cache),
        resizable=start.cache_grows,
    )
    output = end.token_ids[:, start.last_index + 1 :]
    return SearchResult(ops.where(output > NO_TOKEN, output, config.pad_token_id), end.scores)


def add_token(config: DecodingConfig, state: State, logits: Tensor) -> State:
    """Adds the token that its (rows, vocabulary) logits choose to each row that is not done."""
    column, goes_on = state.index + 1, ops.logical_not(state.done)
    new = next_tokens(logits, state.token_ids, column, state.seeds, state.counts, config)
    here = ops.equal(indices(ops.shape(state.token_ids)[1]), column)
    counts = state.counts + ops.cast(goes_on, "int32")
    ends = ops.logical_or(config.is_end(new.token_ids), counts >= state.limits)
    written = ops.where(goes_on, new.token_ids, NO_TOKEN)
    return state._replace(
        token_ids=ops.where(here, ops.expand_dims(written, 1), state.token_ids),
        last_ids=new.token_ids,
        counts=counts,
        scores=state.scores + ops.where(goes_on, new.scores, 0.0),
        done=ops.logical_or(state.done, ends),
        index=column,
    )


def propose_draft(config: DecodingConfig, state: State) -> Tensor:
    """The (n,) tokens that may follow the only row. They leave room for one of the model's own."""
    room = state.limits[0] - state.counts[0] - 1
    return drafts.proposal(state.token_ids[0, : state.index + 1], state.least_match, room)


def add_draft(config: DecodingConfig, state: State, logits: Tensor, draft: Tensor) -> State:
    """Adds as much of the draft as is right to the only row, and then the model's own token."""
    row, column = state.token_ids[0], state.index + 1
    new = drafts.accepted(logits, row[:column], draft, state.seeds, state.counts, config)
    count = ops.shape(new.token_ids)[0]
    last_ids, counts = new.token_ids[-1:], state.counts + count
    return state._replace(
        token_ids=ops.concatenate([row[:column], new.token_ids, row[column + count :]])[None],
        last_ids=last_ids,
        counts=counts,
        scores=state.scores + ops.sum(new.scores),
        done=ops.logical_or(config.is_end(last_ids), counts >= state.limits),
        index=state.index + count,
        least_match=drafts.next_least_match(state.least_match, count),
    )
