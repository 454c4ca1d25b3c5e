"""From logits to the next tokens: the processing that all searches share, and the choice."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.tensors import indices, softmax, take_per_row
from keras_transformer.decoding.config import NO_TOKEN, DecodingConfig
from keras_transformer.decoding.step import Given, SearchResult
from keras_transformer.errors import check_number

# The score of what must not happen. Finite, so that sums and ratios stay numbers.
IMPOSSIBLE = -1e30


def next_tokens(
    logits: Tensor,
    texts: Tensor,
    column: Tensor,
    seeds: Tensor,
    counts: Tensor,
    config: DecodingConfig,
) -> SearchResult:
    """The (rows,) tokens for that column of the (rows, length) texts, and their log-probabilities.

    To sample, each row takes the `draw` of its seed and its count of new tokens.
    """
    gains, bars = process_logits(logits, texts, column, {}, config)
    allowed = gains + bars if config.suppressed_token_ids or config.no_repeat_ngram_size else gains

    def likeliest() -> Tensor:
        return wide_top_k(allowed, 1)[1][:, 0]

    def drawn() -> Tensor:
        return _sampled(allowed, draw(seeds, counts), config)

    if config.all_greedy is None:
        chosen = likeliest() if config.temperature is None else drawn()
    else:  # Drawing sorts the whole vocabulary.
        chosen = ops.cond(config.all_greedy, likeliest, drawn)
    return SearchResult(chosen, take_per_row(gains, chosen[:, None])[:, 0])


def process_logits(
    logits: Tensor, output: Tensor, position: Tensor, given: Given, config: DecodingConfig
) -> tuple[Tensor, Tensor]:
    """The log-probabilities of the token at `position`, and IMPOSSIBLE at those that are barred.

    `logits` are (rows, vocabulary), and `output` holds the (rows, length) ids so far.
    """
    size, penalty, ngram = logits.shape[-1], config.repetition_penalty, config.no_repeat_ngram_size
    check_number(0, below=size, end_token_id=config.end_token_id)
    suppressed = np.isin(np.arange(size), config.suppressed_token_ids)
    barred = ops.convert_to_tensor(suppressed[None])
    if config.penalizes_repeats or ngram:
        history, count = _history(output, position, given)
    if config.penalizes_repeats:  # Keskar et al., 2019
        lowered = ops.where(logits > 0, logits / penalty, logits * penalty)
        logits = ops.where(_marked(history, size), lowered, logits)
    if ngram:
        repeats = _completing_an_ngram(history, count, ngram)
        barred = ops.logical_or(barred, _marked(repeats, size))
    if "prefix" in given:
        prefix = ops.pad(given["prefix"], [(0, 0), (0, 1)], constant_values=NO_TOKEN)
        forced = _column(prefix, ops.minimum(position, ops.shape(prefix)[1] - 1))
        barred = ops.where(forced > NO_TOKEN, ops.not_equal(indices(size), forced), barred)
    gains = ops.log_softmax(logits)
    if config.free_tokens:
        gains = gains * ops.cast(position >= config.free_tokens, gains.dtype)
    return gains, ops.cast(barred, "float32") * IMPOSSIBLE


def draw(seeds: Any, counts: Any) -> Tensor:
    """The number in (0, 1) by which a row draws a token, from its int32 seed and count.

    It is a hash. So it needs no state, depends on no other row, and is the same on every backend.
    """
    bits = _shifted(_mixed(ops.bitwise_xor(_mixed(seeds), counts)), 9)
    return ops.cast(2 * bits + 1, "float32") / 2**24


def wide_top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`ops.top_k` of (rows, size), with int32 indices.

    Top-k looks at one value at a time, while a maximum is vectorised. The best values all lie in
    the `count` groups with the highest maxima, so only those are searched.
    """
    size = values.shape[-1]
    width = max(each for each in range(1, math.isqrt(size) + 1) if size % each == 0)
    if width < 4 * count:
        best, places = ops.top_k(values, count)
        return best, ops.cast(places, "int32")
    grouped = ops.reshape(values, (-1, size // width, width))
    groups = ops.cast(ops.top_k(ops.max(grouped, axis=-1), count)[1], "int32")
    best, places = ops.top_k(ops.reshape(take_per_row(grouped, groups), (-1, count * width)), count)
    places = ops.cast(places, "int32")
    return best, take_per_row(groups, places // width) * width + places % width


def _sampled(log_probabilities: Tensor, draws: Tensor, config: DecodingConfig) -> Tensor:
    """Each row's token, from (rows, vocabulary) and a uniform number for each row."""
    size = log_probabilities.shape[-1]
    count = min(config.candidates or size, size)
    ranked, token_ids = ops.top_k(log_probabilities, count)
    if config.top_k is not None:
        ranked = ops.where(indices(count) < config.top_k, ranked, float("-inf"))
    shares = softmax(ranked / config.temperature)
    if config.top_p is not None:
        shares = ops.where(ops.cumsum(shares, axis=-1) - shares < config.top_p, shares, 0.0)
    bounds = ops.cumsum(shares, axis=-1)
    passed = bounds < draws[:, None] * bounds[:, -1:]
    rank = ops.sum(ops.cast(passed, "int32"), axis=-1, keepdims=True)
    return ops.cast(take_per_row(token_ids, rank)[:, 0], "int32")


def _mixed(x: Tensor) -> Tensor:
    """Scrambles 32 bits, one to one. The sum and the products wrap round."""
    x = x + (0x9E3779B9 - 2**32)
    x = ops.bitwise_xor(x, _shifted(x, 16)) * 0x21F0AAAD
    x = ops.bitwise_xor(x, _shifted(x, 15)) * 0x735A2D97
    return ops.bitwise_xor(x, _shifted(x, 15))


def _shifted(x: Tensor, places: int) -> Tensor:
    """To the right, as if it had no sign: not every backend computes with uint32."""
    return ops.bitwise_and(ops.right_shift(x, places), 2 ** (32 - places) - 1)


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
