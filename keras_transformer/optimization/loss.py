"""Label-smoothed cross-entropy: section 5.4 of the paper."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.gradients import with_gradient
from keras_transformer.backend.replicas import evened_out
from keras_transformer.backend.tensors import take_per_row
from keras_transformer.errors import check_number
from keras_transformer.layers.base import register
from keras_transformer.layers.keras_masks import keras_mask_of
from keras_transformer.layers.masks import all_of, check_shape, dense_tensor
from keras_transformer.optimization.batch import WeightedBatch, counted_ids

_AXES = ("batch", "length")


class TokenLosses(NamedTuple):
    """Float32 values for each token."""

    cross_entropy: Tensor
    correct: Tensor  # 1 where no token is likelier than the target
    disagreement: Tensor  # The mean of the two KL divergences between paired rows


def smoothed_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """The plain form: (..., vocabulary) logits and (...) ids give (...) losses.

    The target keeps 1 - smoothing, and the rest is spread over the whole vocabulary.
    """
    logits = ops.cast(logits, "float32")
    rows = ops.reshape(logits, (-1, logits.shape[-1]))
    chosen = take_per_row(rows, ops.reshape(ops.cast(targets, "int32"), (-1, 1)))[:, 0]
    expected = (1 - smoothing) * chosen + smoothing * ops.mean(rows, axis=-1)
    return ops.reshape(ops.logsumexp(rows, axis=-1) - expected, ops.shape(targets))


@register
class TokenCrossEntropy(keras.Loss):
    """The mean cross-entropy of the real tokens, from (batch, length) ids and their logits.

    Keras's own losses take a mean on each replica, so that a token counts for more on a replica
    that has few. This one gives the update and the logged loss of a single device.

    Args:
        ignore_id: The target that is padding, if any. Negative targets are left out too, and so
            are the places that Keras's mask of the logits hides.
        label_smoothing: The share of each target that is spread over the vocabulary.

    >>> round(float(kt.TokenCrossEntropy()(np.array([[1, 0]]), np.zeros((1, 2, 4)))), 3)
    1.386
    """

    def __init__(
        self,
        ignore_id: int | None = 0,
        label_smoothing: float = 0.0,
        *,
        name: str = "token_cross_entropy",
    ) -> None:
        super().__init__(name=name, dtype="float32")
        check_number(0, below=1, label_smoothing=label_smoothing)
        self.ignore_id = ignore_id
        self.label_smoothing = label_smoothing

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        mask = keras_mask_of(y_pred)
        logits, targets = dense_tensor("y_pred", y_pred), dense_tensor("y_true", y_true)
        if tuple(targets.shape[len(logits.shape) - 1 :]) == (1,):
            targets = ops.squeeze(targets, -1)
        check_shape("y_true", targets, dict(zip(_AXES, logits.shape[:-1], strict=False)), ())
        is_text = ops.not_equal(targets, -1 if self.ignore_id is None else self.ignore_id)
        ids, real = counted_ids(targets, all_of(is_text, mask), logits.shape[-1])
        batch = WeightedBatch.of(None, ids, real, sample_weight)
        total = ops.sum(self.call(ids, logits) * batch.weights)
        return evened_out(ops.divide_no_nan(total, batch.totals().targets))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        ids = ops.reshape(y_true, ops.shape(y_pred)[:-1])
        return smoothed_cross_entropy(y_pred, ids, self.label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ignore_id", "label_smoothing", "name")}


def fused_token_losses(
    states: Tensor, table: Tensor, targets: Tensor, smoothing: float, paired: bool = False
) -> TokenLosses:
    """The same loss from (tokens, width) states y and the (vocabulary, width) output table E.

    The logits are linear in E, so with t = (1 - smoothing) E[target] + smoothing mean(E) the loss
    is logsumexp(y Eᵀ) - y·t, and only the first term is as wide as the vocabulary.

    With `paired`, the two halves of the rows are the same tokens under different dropout. The
    gradient of their disagreement takes each half's distribution as a fixed target for the other.
    """
    wanted = ops.cast(ops.take(table, targets, axis=0), "float32")
    if smoothing:  # The mean reads the whole table.
        mean = ops.mean(ops.cast(table, "float32"), axis=0)
        wanted = (1 - smoothing) * wanted + smoothing * mean
    terms = _softmax_terms(states, ops.cast(table, states.dtype), targets, paired)
    return TokenLosses(
        cross_entropy=terms[0] - ops.sum(ops.cast(states, "float32") * wanted, axis=-1),
        correct=ops.stop_gradient(terms[1]),
        disagreement=terms[2],
    )


def _softmax_terms(states: Tensor, table: Tensor, targets: Tensor, paired: bool) -> Tensor:
    """(3, tokens): logsumexp of the logits, whether the target is the likeliest, disagreement."""

    def gap_to_pair(rows: Tensor) -> Tensor:
        first, second = ops.split(rows, 2)
        return ops.concatenate([first - second, second - first])

    @with_gradient
    def terms(states: Tensor, table: Tensor) -> tuple[Tensor, Callable]:
        logits = ops.cast(ops.matmul(states, ops.transpose(table)), "float32")
        # A lane may have no real token, and Keras would refuse its empty logits.
        highest = ops.max(logits, axis=-1, keepdims=True, initial=-math.inf)
        # The softmax before its division, which is cheaper on the narrow side of each product.
        odds = ops.exp(logits - highest)
        total = ops.sum(odds, axis=-1, keepdims=True)
        log_sum = (highest + ops.log(total))[:, 0]
        correct = ops.cast(take_per_row(odds, targets[:, None])[:, 0] >= 1, "float32")
        odds = ops.cast(odds, states.dtype)
        expected = ops.cast(ops.matmul(odds, table), "float32") / total
        wide_states = ops.cast(states, "float32")
        disagreement = ops.zeros_like(log_sum)
        if paired:  # KL(p, q) + KL(q, p) = (p - q)·(z - z') = (p E - q E)·(y - y')
            disagreement = ops.sum(gap_to_pair(expected) * gap_to_pair(wide_states), axis=-1) / 2

        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
            by_sum, by_disagreement = upstream[0][:, None], upstream[2][:, None]
            d_states, pull = by_sum * expected, by_sum * wide_states
            if paired:
                d_states = d_states + by_disagreement * gap_to_pair(expected)
                pull = pull + gap_to_pair(by_disagreement * wide_states)
            d_table = ops.matmul(ops.cast(ops.transpose(pull) / total[:, 0], states.dtype), odds)
            return ops.cast(d_states, states.dtype), ops.transpose(d_table)

        return ops.stack([log_sum, correct, disagreement]), gradient

    return terms(states, table)
