"""Several tokens a step: a draft is copied from the text so far, and one step checks all of it.

A step reads all the weights whether it has one token or sixteen. Only the tokens that the model
would have chosen anyway are kept, so a draft changes the time and not the text.

Each token of a step still costs its arithmetic. So drafts serve only a row that is alone: the rows
of a batch share the reading of the weights already, and all would be padded to the longest draft.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.tensors import indices, take_rows
from keras_transformer.decoding.config import NO_TOKEN, DecodingConfig
from keras_transformer.decoding.logits import next_tokens
from keras_transformer.decoding.step import SearchResult

USUAL_DRAFT, LONGEST_DRAFT = 15, 31
SHORTEST_MATCH, _LONGEST_MATCH = 3, 32


def may_have_proposal(text: Sequence[int]) -> bool:
    """Whether the text's last tokens have come before. A loop in Python then saves a program."""
    if len(text) <= SHORTEST_MATCH:
        return False
    windows = np.lib.stride_tricks.sliding_window_view(text, SHORTEST_MATCH)
    return bool((windows[:-1] == windows[-1]).all(axis=1).any())


def proposal(text: Tensor, least_match: Tensor, room: Tensor) -> Tensor:
    """The ids that followed the longest earlier match of the end of a (length,) text.

    There are none if that match is shorter than `least_match`, and never more than `room`.
    """
    length, back = ops.shape(text)[0], indices(_LONGEST_MATCH)
    ends = ops.cast(ops.nonzero(ops.equal(text[:-1], text[-1]))[0], "int32")
    padded = ops.pad(text, [(_LONGEST_MATCH, 0)], constant_values=NO_TOKEN)
    earlier = take_rows(padded, ends[:, None] + _LONGEST_MATCH - back)
    matches = _leading(ops.equal(earlier, take_rows(padded, length - 1 + _LONGEST_MATCH - back)))
    best = ops.max(matches * length + ends, initial=0)  # The longest, and of those the latest
    # A copy that has gone on for long is likely to go on, and earns a longer draft.
    size = ops.where(best // length < _LONGEST_MATCH, USUAL_DRAFT, LONGEST_DRAFT)
    count = ops.where(best // length < least_match, 0, ops.minimum(room, size))
    start = best % length + 1
    # A copy that reaches the end of the text goes on with what it has itself written.
    return take_rows(text, start + indices(count) % ops.maximum(length - start, 1))


def accepted(
    logits: Tensor, text: Tensor, draft: Tensor, seed: Tensor, count: Tensor, config: DecodingConfig
) -> SearchResult:
    """The tokens of the draft that are right, and the model's own next one: (1 to n + 1,).

    None follows an end token. The (n + 1, vocabulary) `logits` are those after the text and after
    each of the draft's n tokens. The (1,) `seed` and `count` of new tokens are the row's.
    """
    whole, size = ops.concatenate([text, draft]), ops.shape(draft)[0]
    length, steps = ops.shape(whole)[0], indices(size + 1)
    places = indices(length) - size + steps[:, None]  # Each row ends one token later.
    texts = ops.where(places < 0, NO_TOKEN, take_rows(whole, ops.maximum(places, 0)))
    chosen, scores = next_tokens(logits, texts, length, seed, count + steps, config)
    is_right = ops.logical_and(ops.equal(chosen[:-1], draft), ~config.is_end(draft))
    kept = _leading(is_right) + 1
    return SearchResult(chosen[:kept], scores[:kept])


def next_least_match(least_match: Any, kept: Any) -> Any:
    """A draft costs about two steps. After one that did not pay, the next needs twice the match."""
    return ops.where(kept > 2, SHORTEST_MATCH, ops.minimum(2 * least_match, _LONGEST_MATCH))


def _leading(flags: Tensor) -> Tensor:
    """How many of the last axis's first flags are all True."""
    return ops.sum(ops.cumprod(ops.cast(flags, "int32"), axis=-1), axis=-1)
