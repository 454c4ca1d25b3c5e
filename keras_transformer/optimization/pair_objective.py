"""The built-in losses of an embedding model, which compare each pair of texts with all the others.

A batch's rows hold its distinct texts, several in each. Its targets say which of them are pairs:

    "rows"       (rows,)               The row's number, from 1. It finds its place by that again.
    "pairs"      (rows, n, 2)          A pair's two texts, each as row * texts in a row + place
    "is_pair"    (rows, n)             False where a place in "pairs" is empty
    "negatives"  (rows, n, all texts)  The texts that its first must lie farther from; or else
    "scores"     (rows, n)             How alike its texts are

Replicas, micro-batches and lanes each encode some rows. Each computes the whole batch's loss, but
only the gradient through its own vectors, so that all together give the update of one device.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.compiling import no_gradients, xla_function
from keras_transformer.backend.hardware import lane_count
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.replicas import replica_count, sum_over_replicas
from keras_transformer.backend.tensors import indices, take_per_row, take_rows, transposed
from keras_transformer.errors import InputError, check_choice, check_positive
from keras_transformer.optimization.batch import Sums, Totals, WeightedBatch
from keras_transformer.optimization.objective import Objective

_LEFT_OUT = -1e30
_NOT_ONE_BATCH = (
    "The rows of a step must be one batch of `Embedder.dataset`, which a strategy shares out by "
    "itself. Rows that are missing or repeated: "
)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return ops.matmul(first, transposed(second))


def _squared_length(vectors: Tensor) -> Tensor:
    return ops.sum(ops.square(vectors), axis=1, keepdims=True)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * ops.rsqrt(ops.maximum(_squared_length(vectors), 1e-24))


def _distance(first: Tensor, second: Tensor) -> Tensor:
    squared = _squared_length(first) + transposed(_squared_length(second)) - 2 * _dot(first, second)
    return ops.sqrt(ops.maximum(squared, 1e-12))


SIMILARITIES = {  # From (n, width) and (m, width) vectors to (n, m)
    "cosine": lambda a, b: _dot(_unit(a), _unit(b)),
    "dot": _dot,
    "euclidean": lambda a, b: -_distance(a, b),
    "manhattan": lambda a, b: -ops.sum(ops.abs(a[:, None] - b[None]), axis=2),
}


def ranking_loss(
    right: Tensor, others: Tensor, is_negative: Tensor, real: Tensor
) -> tuple[Tensor, Tensor]:
    """The cross-entropy of finding a positive among negatives (Henderson et al., 2017).

    It takes (pairs,) logits of the positives and (pairs, texts) of all texts, and gives the means
    of the loss and of the accuracy.
    """
    wrong = ops.where(is_negative, others, _LEFT_OUT)
    losses = ops.logsumexp(ops.concatenate([right[:, None], wrong], axis=1), axis=1) - right
    correct = ops.cast(right > ops.max(wrong, axis=1), "float32")
    return ops.sum(losses * real) / ops.sum(real), ops.sum(correct * real) / ops.sum(real)


def order_loss(logits: Tensor, scores: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """CoSENT (Su, 2022): log(1 + Σ exp(logitᵢ - logitⱼ)), over all pairs with scoreᵢ < scoreⱼ.

    Only the order of the (pairs,) scores counts. The accuracy is the share of it that is kept.
    """
    counts = ops.cast(scores[:, None] < scores[None], "float32") * real[:, None] * real[None]
    gaps = ops.reshape(ops.where(counts > 0, logits[:, None] - logits[None], _LEFT_OUT), (-1,))
    correct = ops.sum(counts * ops.cast(logits[:, None] < logits[None], "float32"))
    return ops.logsumexp(ops.pad(gaps, [(0, 1)])), ops.divide_no_nan(correct, ops.sum(counts))


@dataclasses.dataclass
class PairObjective(Objective):
    """The ranking loss or, where the pairs have scores, the loss of their order."""

    accuracy_name, compares_rows = "accuracy", True

    similarity: str
    scale: float  # From similarities to logits

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("similarity", self.similarity, SIMILARITIES)
        check_positive(scale=self.scale)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("similarity", "scale", "accumulation_steps")}

    def batch(self, data: Any) -> WeightedBatch:
        inputs, targets, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if not (isinstance(targets, Mapping) and "pairs" in targets):
            raise InputError(
                "The built-in loss learns from the batches of `Embedder.dataset`. For other "
                "targets, compile with a `loss` of your own."
            )
        if sample_weight is not None or self.feeds_metrics:
            raise InputError("The built-in loss of pairs takes no `sample_weight` or `metrics`.")
        inputs, targets = keras.tree.map_structure(ops.convert_to_tensor, (inputs, dict(targets)))
        return WeightedBatch.of(inputs, *self.counted(inputs, targets), None)

    def counted(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        return targets, targets["is_pair"]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError("No pair has a loss apart from the others.")

    def totals(self, batch: WeightedBatch) -> Totals:
        """Micro-batches come one by one, and within XLA replicas cannot hear from each other.

        For those, a first pass without gradients finds all vectors (Gao et al., 2021).
        """
        if self.accumulation_steps == 1 and not (self.fixed_shapes and replica_count() > 1):
            return batch.totals()
        ahead = xla_function(self._vectors_ahead) if self.fixed_shapes else self._vectors_ahead
        with no_gradients():
            return batch.totals()._replace(whole=_gathered(ahead(batch), batch))

    def share(self, batch: WeightedBatch, totals: Totals, training: bool) -> tuple[Tensor, Sums]:
        loss, correct = self._judged(self._vectors(batch, training), batch, totals)
        return loss, Sums(loss, correct)

    def loss_of(self, logits: Tensor, batch: WeightedBatch, totals: Totals) -> Tensor:
        return self._judged(logits, batch, totals)[0]

    def count_correct(self, logits: Tensor, batch: WeightedBatch) -> Tensor:
        return self._judged(logits, batch, batch.totals())[1]

    def _judged(
        self, vectors: Tensor, batch: WeightedBatch, totals: Totals
    ) -> tuple[Tensor, Tensor]:
        """This part's share of the loss and of the right answers, given its own vectors."""
        whole = totals.whole or _gathered(ops.stop_gradient(vectors), batch)
        own = _placed(vectors, batch.targets["rows"], ops.shape(whole["vectors"])[0])
        texts = _joined(whole["vectors"] + (own - ops.stop_gradient(own)))
        pairs, real = ops.cast(_joined(whole["pairs"]), "int32"), _joined(whole["is_pair"])
        logits = self.scale * SIMILARITIES[self.similarity](take_rows(texts, pairs[:, 0]), texts)
        right = take_per_row(logits, pairs[:, 1:])[:, 0]
        if "scores" in whole:
            loss, accuracy = order_loss(right, _joined(whole["scores"]), real)
        else:
            loss, accuracy = ranking_loss(right, logits, _joined(whole["negatives"]) > 0, real)
        # The gradient is this part's already, but the value is that of all parts.
        value, count = ops.stop_gradient(loss), ops.sum(batch.real)
        loss = loss - value + value * count / totals.targets
        return self.loss_weight * loss + self.penalties(batch, totals), accuracy * count

    def _vectors(self, batch: WeightedBatch, training: bool) -> Tensor:
        """(rows, texts, width). The lanes' calls share no tensor, so they run side by side."""
        lanes = lane_count() if self.is_stock and not self.fixed_shapes else 1
        if lanes == 1:
            return self.model(batch.inputs, training=training)
        stacked = batch.split(lanes).inputs
        each = [self.model(_part(stacked, lane), training=training) for lane in range(lanes)]
        return ops.concatenate(each)[: ops.shape(batch.real)[0]]

    def _vectors_ahead(self, batch: WeightedBatch) -> Tensor:
        """Those that the step will find. It leaves the seeds as they are, so dropout repeats."""
        model, parts = self.model, self.accumulation_steps
        rows, texts, _ = ops.shape(batch.inputs["pooling_mask"])
        stacked = batch._replace(targets=indices(rows) + 1).split(parts)
        weights = {id(weight): (weight, weight.value) for weight in model.weights}
        seeds = [each for each in model.non_trainable_variables if id(each) not in weights]

        def add_part(state: tuple) -> tuple:
            index, values, so_far = state
            part, mapping = _part(stacked, index), zip(seeds, values, strict=True)
            with keras.StatelessScope([*weights.values(), *mapping]) as scope:
                vectors = _placed(self._vectors(part, training=True), part.targets, rows)
            return index + 1, [scope.get_current_value(seed) for seed in seeds], so_far + vectors

        zeros = ops.zeros((rows, texts, model.output_dim), "float32")
        start = (0, [ops.copy(seed.value) for seed in seeds], zeros)
        return while_loop(lambda state: state[0] < parts, add_part, start)[2]


def _gathered(vectors: Tensor, batch: WeightedBatch) -> dict[str, Tensor]:
    """The vectors and the targets of all replicas, as floats in the whole batch's order."""
    numbers = batch.targets["rows"]
    count = ops.shape(numbers)[0]
    if replica_count() > 1:
        count = ops.cast(sum_over_replicas(ops.cast(count, "float32")), "int32")
    own = batch.targets | {"vectors": vectors, "rows": ops.ones_like(numbers)}
    whole = sum_over_replicas({name: _placed(each, numbers, count) for name, each in own.items()})
    check_at_most(ops.sum(ops.cast(ops.not_equal(whole["rows"], 1), "int32")), 0, _NOT_ONE_BATCH)
    return whole


def _placed(rows: Tensor, numbers: Tensor, count: Any) -> Tensor:
    """`count` rows, with zeros but for these. A row with the number 0 only fills a part up."""
    places = ops.where(numbers > count, 0, numbers)  # `_gathered` says what that means.
    return ops.segment_sum(ops.cast(rows, "float32"), places, num_segments=count + 1)[1:]


def _joined(tensor: Tensor) -> Tensor:
    """With its first two axes as one."""
    return ops.reshape(tensor, (-1, *ops.shape(tensor)[2:]))


def _part(stacked: Any, index: Any) -> Any:
    return keras.tree.map_structure(lambda tensor: tensor[index], stacked)
