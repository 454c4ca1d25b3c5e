"""What a search may produce: the one place that adjusts a model's logits."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.tensors import indices
from keras_transformer_runtime.search_options import SearchOptions

# The score of what must not happen. Finite, so that sums and ratios stay numbers.
IMPOSSIBLE = -1e30
NO_TOKEN = -1

# Optional (rows, length) ids that come with each row: the "prompt" before the output, and the
# "prefix" that the output must start with. NO_TOKEN fills them up, on the left and on the right.
Given: TypeAlias = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Rules:
    """The user's options, and what the model adds to them."""

    options: SearchOptions
    end_token_id: int | None
    pad_token_id: int = 0  # Follows the end token
    suppressed_token_ids: Sequence[int] = ()
    min_tokens: int = 0  # Before the end token
    force_end: bool = False  # The last token within the limit is the end token.


def adjusted(
    logits: Tensor, output: Tensor, position: Tensor, given: Given, rules: Rules
) -> tuple[Tensor, Tensor]:
    """The log-probabilities of the token at `position`, and IMPOSSIBLE at those that are barred.

    `logits` are (rows, vocabulary), and `output` holds the (rows, length) ids so far.
    """
    options, size = rules.options, logits.shape[-1]
    suppressed = np.isin(np.arange(size), rules.suppressed_token_ids)
    barred = ops.convert_to_tensor(suppressed[None])
    if options.repetition_penalty != 1 or options.no_repeat_ngram_size:
        history, count = _history(output, position, given)
    if options.repetition_penalty != 1:  # Keskar et al., 2019
        lowered = ops.where(
            logits > 0, logits / options.repetition_penalty, logits * options.repetition_penalty
        )
        logits = ops.where(_marked(history, size), lowered, logits)
    if options.no_repeat_ngram_size:
        repeats = _completing_an_ngram(history, count, options.no_repeat_ngram_size)
        barred = ops.logical_or(barred, _marked(repeats, size))
    if "prefix" in given:
        prefix = ops.pad(given["prefix"], [(0, 0), (0, 1)], constant_values=NO_TOKEN)
        forced = _column(prefix, ops.minimum(position, ops.shape(prefix)[1] - 1))
        barred = ops.where(forced > NO_TOKEN, ops.not_equal(indices(size), forced), barred)
    return ops.log_softmax(logits), ops.cast(barred, "float32") * IMPOSSIBLE


def _history(output: Tensor, position: Tensor, given: Given) -> tuple[Tensor, Tensor]:
    """The prompt and the output so far, and the column of the next token."""
    history = ops.where(indices(ops.shape(output)[1]) < position, output, NO_TOKEN)
    if "prompt" not in given:
        return history, position
    prompt = given["prompt"]
    return ops.concatenate([prompt, history], axis=1), position + ops.shape(prompt)[1]


def _completing_an_ngram(history: Tensor, count: Tensor, size: int) -> Tensor:
    """The tokens that once followed the last `size` - 1 tokens, and NO_TOKEN elsewhere."""
    found, earlier = history, ops.pad(history, [(0, 0), (0, 1)], constant_values=NO_TOKEN)
    for _ in range(size - 1):
        earlier = ops.pad(earlier[:, :-1], [(0, 0), (1, 0)], constant_values=NO_TOKEN)
        same = ops.logical_and(ops.equal(earlier, _column(earlier, count)), earlier > NO_TOKEN)
        found = ops.where(same[:, :-1], found, NO_TOKEN)
    return found


def _column(matrix: Tensor, index: Tensor) -> Tensor:
    return ops.take(matrix, ops.reshape(index, (1,)), axis=1)


def _marked(token_ids: Tensor, size: int) -> Tensor:
    """(rows, length) ids -> (rows, size), True at each row's tokens."""
    rows = ops.shape(token_ids)[0]
    places = ops.expand_dims(indices(rows), 1) * size + ops.maximum(token_ids, 0)
    real = ops.reshape(ops.cast(token_ids > NO_TOKEN, "float32"), (-1,))
    counts = ops.scatter(ops.reshape(places, (-1, 1)), real, (rows * size,))
    return ops.reshape(counts, (-1, size)) > 0
