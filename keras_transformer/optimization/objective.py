"""The built-in loss: the mean smoothed cross-entropy of all real target tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.tensors import take_rows
from keras_transformer.optimization.batch import Sums, WeightedBatch
from keras_transformer.optimization.loss import fused_token_losses
from keras_transformer_runtime.errors import check_at_least, check_number


class Head(Protocol):
    """From (..., width) states to the vocabulary."""

    def logits(self, states: Tensor) -> Tensor: ...

    def factors(self, states: Tensor) -> tuple[Tensor, Tensor]: ...


@dataclasses.dataclass
class Objective:
    """All that the training step of a backend knows of a model, beside its Keras interface."""

    model: keras.Model
    final_states: Callable[[Any, bool], Tensor]  # Of inputs, given whether it is training
    real_targets: Callable[[Any, Tensor], Tensor]  # Of inputs and targets
    head: Head
    label_smoothing: float
    consistency_weight: float
    accumulation_steps: int
    fixed_shapes: bool  # For XLA
    feeds_metrics: bool  # Whether the user has metrics, which need the logits

    def __post_init__(self) -> None:
        check_number(0, below=1, label_smoothing=self.label_smoothing)
        check_number(0, consistency_weight=self.consistency_weight)
        check_at_least(1, accumulation_steps=self.accumulation_steps)
        self.trackers = [
            keras.metrics.Mean(name="token_accuracy"),
            keras.metrics.Sum(name="tokens"),
        ]

    def set_consistency_weight(self, weight: float) -> None:
        self.consistency_weight = weight
        self.model.train_function = None  # The next `fit` traces the step again.

    def batch(self, data: Any) -> WeightedBatch:
        """From Keras's (x, y) or (x, y, sample weights), the last by row or by token."""
        inputs, targets, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        inputs, targets = keras.tree.map_structure(ops.convert_to_tensor, (inputs, targets))
        targets = ops.cast(targets, "int32")
        weights = ops.cast(
            ops.logical_and(self.real_targets(inputs, targets), targets >= 0), "float32"
        )
        if sample_weight is not None:
            extra = ops.cast(sample_weight, "float32")
            weights = weights * (extra[:, None] if len(extra.shape) == 1 else extra)
        return WeightedBatch(inputs, ops.maximum(targets, 0), weights)

    def share(
        self, batch: WeightedBatch, all_tokens: Tensor, training: bool, shares: int = 1
    ) -> tuple[Tensor, Sums]:
        """What one of `shares` parts of an update adds to its loss, and the totals to log."""
        paired = training and self.consistency_weight > 0
        if paired:
            batch = keras.tree.map_structure(lambda rows: ops.concatenate([rows, rows]), batch)
            batch = batch._replace(weights=batch.weights / 2)
        states = self.final_states(batch.inputs, training)
        if self.feeds_metrics:
            logits = self.head.logits(states)
            self.model.compute_metrics(batch.inputs, batch.targets, logits, batch.weights)

        states = ops.reshape(states, (-1, states.shape[-1]))
        targets, weights = ops.reshape(batch.targets, (-1,)), ops.reshape(batch.weights, (-1,))
        if not self.fixed_shapes:
            real = ops.cast(ops.nonzero(weights)[0], "int32")
            states, targets, weights = (take_rows(t, real) for t in (states, targets, weights))
        losses = fused_token_losses(
            *self.head.factors(states), targets, self.label_smoothing, paired
        )
        sums = Sums(*(ops.sum(each * weights) for each in (*losses[:2], 1.0)))
        total = sums.loss + self.consistency_weight * ops.sum(losses.disagreement * weights)
        return ops.divide_no_nan(total, all_tokens) + sum(self.model.losses) / shares, sums

    def record(self, sums: Sums) -> dict[str, Tensor]:
        """Adds a step to the running metrics, and returns them all."""
        values = sums.logs()
        for metric in self.model.metrics:
            if metric.name in values:
                weight = None if metric.name == "tokens" else sums.tokens
                metric.update_state(values[metric.name], sample_weight=weight)
        return self.model.get_metrics_result()
