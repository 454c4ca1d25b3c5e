"""A compiled loss is a mean over all of an update's real targets, however they are shared out.

The built-in losses of a classifier are here too: of one label, of several, and of scores.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.errors import InputError, check_at_least, check_number
from keras_transformer.layers.keras_masks import with_keras_mask
from keras_transformer.layers.masks import dense_tensor
from keras_transformer.optimization.batch import Sums, Totals, WeightedBatch, counted_ids
from keras_transformer.optimization.loss import smoothed_cross_entropy


@dataclasses.dataclass
class Objective(abc.ABC):
    """All that the training step of a backend knows of a model, beside its Keras interface."""

    is_built_in: ClassVar[bool] = True
    accuracy_name: ClassVar[str | None] = None
    count_name: ClassVar[str | None] = None  # The name of the logged count of targets
    # Whether a row's loss depends on the others. Then `share` runs the lanes itself.
    compares_rows: ClassVar[bool] = False

    model: keras.Model
    real_targets: Callable[[Any, Tensor], Tensor]  # It says which rows or tokens count.
    _: dataclasses.KW_ONLY
    label_smoothing: float = 0.0
    accumulation_steps: int = 1
    loss_weight: float = 1.0
    fixed_shapes: bool = False  # Whether no shape may depend on values, as under XLA
    feeds_metrics: bool = False  # Whether the user has metrics, which need the logits
    is_stock: bool = False  # Whether no code of the user's could notice that a batch is split
    logs_each_step: bool = True  # If False, it logs the epoch's means so far, as Keras does.

    def __post_init__(self) -> None:
        check_number(0, below=1, label_smoothing=self.label_smoothing)
        check_at_least(1, accumulation_steps=self.accumulation_steps)
        self.trackers: list[keras.Metric] = []

    def track(self, names_taken: set[str]) -> None:
        """Makes the metrics that come with the loss. A user's metric of the same name wins."""
        if self.accuracy_name and self.accuracy_name not in names_taken:
            self.trackers.append(keras.metrics.Mean(name=self.accuracy_name))
        if self.count_name and self.logs_each_step:
            self.trackers.append(keras.metrics.Sum(name=self.count_name))

    def options(self) -> dict[str, Any]:
        """The arguments of `compile` that make it again."""
        return {name: getattr(self, name) for name in ("label_smoothing", "accumulation_steps")}

    @abc.abstractmethod
    def counted(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets as `losses` takes them, and which of those losses count."""

    @abc.abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """A loss for each row, or for each token."""

    def correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        """1 where the model is right and 0 elsewhere, in the shape of the losses."""
        return ops.cast(ops.equal(ops.argmax(logits, axis=-1), targets), "float32")

    def batch(self, data: Any) -> WeightedBatch:
        """Reads Keras's (x, y) or (x, y, sample weights), with weights by row or by token."""
        inputs, targets, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if len(flat := keras.tree.flatten(targets)) == 1 and ops.is_tensor(flat[0]):
            targets = flat[0]  # Keras also takes a list of the one output's targets.
        inputs = keras.tree.map_structure(lambda each: dense_tensor("x", each), inputs)
        targets, real = self.counted(inputs, dense_tensor("y", targets))
        return WeightedBatch.of(inputs, targets, real, sample_weight)

    def totals(self, batch: WeightedBatch) -> Totals:
        """What each part of a training update must know of the whole. It may run the model."""
        return batch.totals()

    def share(self, batch: WeightedBatch, totals: Totals, training: bool) -> tuple[Tensor, Sums]:
        """What a part of an update adds to its loss, and to the logs."""
        logits = self.model(batch.inputs, training=training)
        self.feed_metrics(batch, logits)
        loss = self.loss_of(logits, batch, totals)
        return loss, Sums(loss, self.count_correct(logits, batch))

    def loss_of(self, logits: Tensor, batch: WeightedBatch, totals: Totals) -> Tensor:
        return self.loss_weight * self.reduced(logits, batch, totals) + self.penalties(
            batch, totals
        )

    def reduced(self, logits: Tensor, batch: WeightedBatch, totals: Totals) -> Tensor:
        """As in Keras, sample weights scale the losses, and leave the divisor alone."""
        total = ops.sum(self.losses(logits, batch.targets) * batch.weights)
        return ops.divide_no_nan(total, totals.targets)

    def penalties(self, batch: WeightedBatch, totals: Totals) -> Tensor:
        """This part's share of what regularizers and `add_loss` have added."""
        if not (losses := self.model.losses):
            return 0.0
        total = sum(ops.sum(ops.cast(loss, "float32")) for loss in losses)
        return total * ops.divide_no_nan(ops.sum(batch.real_rows()), totals.rows)

    def count_correct(self, logits: Tensor, batch: WeightedBatch) -> Tensor:
        if not self.accuracy_name:
            return ops.zeros((), "float32")
        return ops.sum(self.correct(logits, batch.targets) * batch.real)

    def feed_metrics(self, batch: WeightedBatch, logits: Tensor) -> None:
        """Updates the user's metrics. Keras's mask hides the padding from the unweighted ones."""
        if self.feeds_metrics:
            masked = with_keras_mask(logits, batch.real)
            keras.Model.compute_metrics(self.model, None, batch.targets, masked, batch.weights)

    def record(self, sums: Sums, count: Tensor, replicas: int = 1) -> dict[str, Tensor]:
        """Adds a whole update, which each of the replicas does alike, and returns the logs."""
        own = {"loss": sums.loss} | self.update_trackers(sums.correct, count, replicas)
        loss_tracker = next(metric for metric in self.model.metrics if metric.name == "loss")
        loss_tracker.update_state(sums.loss, sample_weight=count)
        return self.model.get_metrics_result() | (own if self.logs_each_step else {})

    def update_trackers(self, correct: Tensor, count: Tensor, replicas: int = 1) -> dict[str, Any]:
        values = {}
        for tracker in self.trackers:
            if tracker.name == self.count_name:
                values[tracker.name] = count
                tracker.update_state(count / replicas)
            else:
                values[tracker.name] = ops.divide_no_nan(correct, count)
                tracker.update_state(values[tracker.name], sample_weight=count)
        return values


@dataclasses.dataclass
class OneLabel(Objective):
    """Cross-entropy, for a label's id in each row or at each token. A negative id is left out."""

    accuracy_name: ClassVar[str | None] = "accuracy"

    num_labels: int

    def counted(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        rank, wanted = (2, "(batch, length)") if self.model.has_token_targets else (1, "(batch,)")
        if tuple(targets.shape[rank:]) == (1,):
            targets = ops.squeeze(targets, -1)
        if len(targets.shape) != rank:
            raise InputError(f"The targets must be ids of shape {wanted}, not {targets.shape}.")
        return counted_ids(targets, self.real_targets(inputs, targets), self.num_labels)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return smoothed_cross_entropy(logits, targets, self.label_smoothing)


class SeveralLabels(OneLabel):
    """The mean binary cross-entropy of (batch, labels) zeros and ones.

    For the accuracy, a row is right if all its labels are.
    """

    def counted(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        targets = ops.cast(targets[:, None] if len(targets.shape) == 1 else targets, "float32")
        if tuple(targets.shape[1:]) not in ((self.num_labels,), (None,)):
            raise InputError(
                f"The targets must have shape (batch, {self.num_labels}), not {targets.shape}."
            )
        if targets.shape[1] is None:  # A single column would be spread over all labels.
            rows, columns = ops.shape(targets)
            message = f"The targets must have {self.num_labels} columns, but differ by "
            check_at_most(abs(columns - self.num_labels), 0, message)
            targets = ops.reshape(targets, (rows, self.num_labels))  # It fails under XLA too.
        return targets, self._checked(targets, self.real_targets(inputs, targets))

    def _checked(self, targets: Tensor, is_real: Tensor) -> Tensor:
        """1 for a real row. Under XLA, which allows no error, an impossible one gets NaN."""
        is_possible = ops.all(ops.logical_and(targets >= 0, targets <= 1), axis=1)
        real = ops.where(is_real, ops.where(is_possible, 1.0, float("nan")), 0.0)
        message = "The targets of several labels must be from 0 to 1. Rows with others: "
        check_at_most(ops.sum(ops.cast(ops.isnan(real), "int32")), 0, message)
        return real

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothed = (1 - self.label_smoothing) * targets + self.label_smoothing / 2
        return ops.mean(ops.softplus(logits) - smoothed * logits, axis=-1)

    def correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ops.cast(ops.all(ops.equal(logits > 0, targets > 0.5), axis=-1), "float32")


class Scores(SeveralLabels):
    """The mean squared error of (batch, labels) numbers. It logs no accuracy."""

    accuracy_name = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing:
            raise InputError("`label_smoothing` has no meaning for regression.")

    def _checked(self, targets: Tensor, is_real: Tensor) -> Tensor:
        return is_real

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ops.mean(ops.square(logits - targets), axis=-1)


OBJECTIVES = {"single_label": OneLabel, "multi_label": SeveralLabels, "regression": Scores}
