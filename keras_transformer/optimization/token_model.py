"""A Keras model with a built-in loss: the mean smoothed cross-entropy of all real tokens."""

import importlib
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import BACKEND, Tensor, take_rows
from keras_transformer.errors import InputError, check_at_least, check_number
from keras_transformer.optimization.batch import Sums, WeightedBatch
from keras_transformer.optimization.loss import fused_token_losses, smoothed_cross_entropy

_steps = importlib.import_module(f"keras_transformer.optimization.{BACKEND}_step")


class TokenModel(keras.Model):
    """The training half of `Transformer`, which supplies the three things below."""

    token_embedding: keras.layers.ReversibleEmbedding
    use_xla: bool

    def _final_states(self, inputs: Any, training: bool) -> Tensor:
        """(batch, length, width): what the output projection turns into logits."""
        raise NotImplementedError

    def _logits(self, states: Tensor) -> Tensor:
        return ops.cast(self.token_embedding(states, reverse=True), "float32")

    def _compile_with_recipe(
        self,
        optimizer: Any,
        loss: Any,
        label_smoothing: float,
        consistency_weight: float,
        accumulation_steps: int,
        **kwargs: Any,
    ) -> None:
        check_number(0, below=1, label_smoothing=label_smoothing)
        check_number(0, consistency_weight=consistency_weight)
        check_at_least(1, accumulation_steps=accumulation_steps)
        if loss is not None and accumulation_steps > 1:
            raise InputError("`accumulation_steps` needs the built-in loss: leave `loss` out.")
        self._built_in_loss = loss is None
        self._label_smoothing = label_smoothing
        self._consistency_weight = consistency_weight
        self._accumulation_steps = accumulation_steps
        self._has_own_metrics = bool(kwargs.get("metrics") or kwargs.get("weighted_metrics"))
        self._xla_step = BACKEND == "jax"
        wanted = self._jit_compile_argument = kwargs.get("jit_compile", "auto")
        if self._built_in_loss and BACKEND == "tensorflow":
            # The step compiles its own inner part, which a strategy does not switch off.
            self._xla_step = self.use_xla if wanted == "auto" else bool(wanted)
            kwargs["jit_compile"] = False
        super().compile(optimizer=optimizer, loss=loss, **kwargs)
        # A closure, so that Keras neither tracks these as the layer's state nor stores them.
        trackers = [keras.metrics.Mean(name="token_accuracy"), keras.metrics.Sum(name="tokens")]
        self._trackers = lambda: trackers

    def _set_consistency_weight(self, weight: float) -> None:
        self._consistency_weight = weight
        self.train_function = None  # The next `fit` traces the step again.

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if not (config and self._built_in_loss):
            return config
        return config | {
            "label_smoothing": self._label_smoothing,
            "consistency_weight": self._consistency_weight,
            "accumulation_steps": self._accumulation_steps,
            "jit_compile": self._jit_compile_argument,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            self.optimizer.build(self.trainable_variables)

    @property
    def metrics(self) -> list[keras.Metric]:
        ours = self._trackers() if self.compiled and self._built_in_loss else []
        return super().metrics + ours

    def train_step(self, *args: Any) -> Any:
        logs = _steps.train_step(self, *args) if self._built_in_loss else super().train_step(*args)
        return _steps.logs_for_strategy(logs) if BACKEND == "tensorflow" else logs

    def test_step(self, *args: Any) -> Any:
        logs = _steps.test_step(self, *args) if self._built_in_loss else super().test_step(*args)
        return _steps.logs_for_strategy(logs) if BACKEND == "tensorflow" else logs

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss of logits `y_pred`, for a training loop of your own."""
        if not (self.compiled and self._built_in_loss):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        _, targets, weights = WeightedBatch.of(((), y, sample_weight))
        losses = smoothed_cross_entropy(y_pred, targets, self._label_smoothing)
        return ops.divide_no_nan(ops.sum(losses * weights), ops.sum(weights)) + sum(self.losses)

    def _objective(
        self, batch: WeightedBatch, all_tokens: Tensor, training: bool, shares: int = 1
    ) -> tuple[Tensor, Sums]:
        """What one of `shares` parts of an update adds to its loss, and the totals to log."""
        paired = training and self._consistency_weight > 0
        if paired:
            batch = keras.tree.map_structure(lambda rows: ops.concatenate([rows, rows]), batch)
            batch = batch._replace(weights=batch.weights / 2)
        states = self._final_states(batch.inputs, training)
        if self._has_own_metrics:
            self.compute_metrics(batch.inputs, batch.targets, self._logits(states), batch.weights)

        states = ops.reshape(states, (-1, states.shape[-1]))
        targets, weights = ops.reshape(batch.targets, (-1,)), ops.reshape(batch.weights, (-1,))
        if not self._xla_step:
            real = ops.cast(ops.nonzero(weights)[0], "int32")
            states, targets, weights = (take_rows(t, real) for t in (states, targets, weights))
        losses = fused_token_losses(
            states, self.token_embedding.embeddings, targets, self._label_smoothing, paired
        )
        sums = Sums(*(ops.sum(each * weights) for each in (*losses[:2], 1.0)))
        total = sums.loss + self._consistency_weight * ops.sum(losses.disagreement * weights)
        return ops.divide_no_nan(total, all_tokens) + sum(self.losses) / shares, sums

    def _record(self, sums: Sums) -> dict[str, Tensor]:
        """Adds a step to the running metrics, and returns them all."""
        values = sums.logs()
        for metric in self.metrics:
            if metric.name in values:
                weight = None if metric.name == "tokens" else sums.tokens
                metric.update_state(values[metric.name], sample_weight=weight)
        return self.get_metrics_result()

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's private hook averages the replicas' first batches to learn their shapes.

        That fails when they differ in size, and between workers. There is no public way round it.
        """
        if self.compiled:
            ids = ops.ones((1, 1), "int32")
            example = ({"encoder_token_ids": ids, "decoder_token_ids": ids}, ids)
            super()._maybe_symbolic_build(data_batch=example)
