"""The built-in loss of text: the mean smoothed cross-entropy of all real target tokens."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.tensors import take_rows
from keras_transformer.errors import InputError, check_number
from keras_transformer.layers.masks import check_shape
from keras_transformer.optimization.batch import Sums, Totals, WeightedBatch, counted_ids
from keras_transformer.optimization.loss import fused_token_losses, smoothed_cross_entropy
from keras_transformer.optimization.objective import Objective


class Head(Protocol):
    """From (..., width) states to the vocabulary."""

    def logits(self, states: Tensor) -> Tensor: ...

    def factors(self, states: Tensor) -> tuple[Tensor, Tensor]: ...


@dataclasses.dataclass
class TokenObjective(Objective):
    """It never holds logits, unless the user's metrics or a subclass's `call` need them."""

    accuracy_name, count_name = "token_accuracy", "tokens"

    # It takes the inputs and `training`. If it is None, the model is called for its logits.
    final_states: Callable[[Any, bool], Tensor] | None
    head: Head
    consistency_weight: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(0, consistency_weight=self.consistency_weight)
        if self.consistency_weight and not self.final_states:
            raise InputError(
                "`consistency_weight` must be 0 for a model with an `activity_regularizer`, or "
                "with a `call`, `compute_loss` or `compute_metrics` of its own."
            )

    def options(self) -> dict[str, Any]:
        return super().options() | {"consistency_weight": self.consistency_weight}

    def set_consistency_weight(self, weight: float) -> None:
        self.consistency_weight = weight
        self.model.train_function = None  # The next `fit` traces the step again.

    def counted(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        if tuple(targets.shape[2:]) == (1,):
            targets = ops.squeeze(targets, -1)
        if len(targets.shape) != 2:
            raise InputError(
                f"The targets must be ids of shape (batch, length), not {targets.shape}."
            )
        real = self.real_targets(inputs, ops.cast(targets, "int32"))
        return counted_ids(targets, real, self.model.vocabulary_size)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return smoothed_cross_entropy(logits, targets, self.label_smoothing)

    def share(self, batch: WeightedBatch, totals: Totals, training: bool) -> tuple[Tensor, Sums]:
        if not self.final_states:
            return super().share(batch, totals, training)
        paired = training and self.consistency_weight > 0
        if paired:
            batch = keras.tree.map_structure(lambda rows: ops.concatenate([rows, rows]), batch)
            batch = batch._replace(real=batch.real / 2, weights=batch.weights / 2)
        states = self.final_states(batch.inputs, training)
        check_shape("y", batch.targets, {"batch": None, "length": states.shape[1]}, broadcast=())
        # Not by the states: the next lane starts only when this one's checks have run.
        ids = batch.inputs
        if isinstance(ids, Mapping):  # The targets follow the last of them that is given.
            ids = [ids[name] for name in self.model.input_names if ids.get(name) is not None][-1]
        gap = ops.shape(ids)[1] - ops.shape(batch.targets)[1]
        check_at_most(abs(gap), 0, "The targets must be as long as the inputs, but differ by ")
        if self.feeds_metrics:
            self.feed_metrics(batch, self.head.logits(states))

        states = ops.reshape(states, (-1, states.shape[-1]))
        targets, real, weights = (ops.reshape(each, (-1,)) for each in batch[1:])
        if not self.fixed_shapes:
            kept = ops.cast(ops.nonzero(real)[0], "int32")
            states, targets, real, weights = (
                take_rows(each, kept) for each in (states, targets, real, weights)
            )
        losses = fused_token_losses(
            *self.head.factors(states), targets, self.label_smoothing, paired
        )
        weights = self.loss_weight * ops.divide_no_nan(weights, totals.targets)
        loss = ops.sum(losses.cross_entropy * weights) + self.penalties(batch, totals)
        disagreement = self.consistency_weight * ops.sum(losses.disagreement * weights)
        return loss + disagreement, Sums(loss, ops.sum(losses.correct * real))
