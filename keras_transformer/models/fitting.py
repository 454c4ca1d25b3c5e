"""Keras's `compile` and `fit` on our models: without padding, and alike on any devices."""

import contextlib
import importlib
import inspect
import warnings
from typing import Any, Literal, TypedDict

import keras
from keras import ops

from keras_transformer.backend.basics import BACKEND, Tensor
from keras_transformer.backend.hardware import hint_at_tuning
from keras_transformer.backend.replicas import (
    evened_out,
    first_part,
    replica_count,
    sum_over_replicas,
)
from keras_transformer.errors import InputError, check_number
from keras_transformer.layers.sublayers import lora_layers, named_sublayers
from keras_transformer.optimization.batch import where_alike
from keras_transformer.optimization.masking import OwnLoss, masked, metric_name
from keras_transformer.optimization.objective import Objective

if BACKEND == "tensorflow":
    from keras_transformer.optimization.tensorflow_start import quick_to_start

_steps = importlib.import_module(f"keras_transformer.optimization.{BACKEND}_step")
# Keras can tell which way is better only for the metrics that were given to `compile`.
_BETTER = dict.fromkeys(("token_accuracy", "accuracy", "bleu", "chrf"), "max")
_BETTER["perplexity"] = "min"
_SET_THE_RATE = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class CompileOptions(TypedDict, total=False):
    """The other arguments of Keras's `compile`, in its order."""

    loss_weights: Any
    metrics: Any
    weighted_metrics: Any
    run_eagerly: bool
    steps_per_execution: int
    jit_compile: bool | Literal["auto"]
    auto_scale_loss: bool


class FittingModel(keras.Model):
    """Its compiled loss is an `objective`, and `fit` takes our step in place of Keras's.

    A subclass with its own `compute_loss` or `compute_metrics` gets Keras's step, which calls them.
    """

    objective: Objective | None = None
    train_function: Any
    test_function: Any
    use_xla: bool
    has_token_targets = False

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `compile`. The loss and the metrics skip the padding."""
        kwargs |= dict(zip(CompileOptions.__annotations__, args, strict=False))
        if loss is None or self._overrides("call") or not OwnLoss.can_reduce(loss):
            self.objective = None
            return self._compile_in_keras(optimizer, kwargs | {"loss": loss})
        objective = OwnLoss(self, self._real_targets, loss, self._id_count())
        self._compile_objective(optimizer, objective, kwargs)
        self.loss = loss
        return None

    def _compile_own_loss(
        self, optimizer: Any, loss: Any, parts: int, ignored: dict[str, Any], options: Any
    ) -> None:
        """For a model that has a built-in loss, whose arguments are `parts` and `ignored`."""
        if parts != 1:
            raise InputError("`accumulation_steps` needs the built-in loss: leave `loss` out.")
        for name in filter(ignored.get, ignored):
            message = f"`{name}` is ignored: it sets the built-in loss, and `loss` replaces that."
            warnings.warn(message, stacklevel=3)
        FittingModel.compile(self, optimizer, loss, **options)

    def _compile_objective(self, optimizer: Any, objective: Objective, options: Any) -> None:
        xla = self._jit_compile_argument = options.get("jit_compile", "auto")
        if self._takes_keras_step and objective.accumulation_steps > 1:
            raise InputError(
                "`accumulation_steps` must be 1 for a model with a `compute_loss` or "
                "`compute_metrics` of its own, which must see whole batches."
            )
        is_all_ours = objective.is_built_in and not self._takes_keras_step
        objective.logs_each_step = is_all_ours
        objective.is_stock = is_all_ours and self._treats_rows_apart()
        objective.fixed_shapes = BACKEND == "jax"
        if BACKEND == "tensorflow" and is_all_ours:
            # The step compiles its own inner part, which a strategy does not switch off.
            objective.fixed_shapes = self.use_xla if xla == "auto" else bool(xla)
            options = options | {"jit_compile": False}
        objective.loss_weight = _loss_weight(options.get("loss_weights"))
        metrics = {n: options[n] for n in ("metrics", "weighted_metrics") if options.get(n)}
        objective.feeds_metrics = bool(metrics)
        objective.track(set(map(metric_name, keras.tree.flatten(metrics))))
        options = options | keras.tree.map_structure(masked, metrics)
        self.objective = objective
        self._compile_in_keras(optimizer, options)

    def _compile_in_keras(self, optimizer: Any, options: dict[str, Any]) -> None:
        super().compile(optimizer=optimizer, **options)
        self._keras_options = lambda: options  # Keras would track the metrics of a bare dictionary.

    def _recompile(self, optimizer: keras.Optimizer | None) -> None:
        """Compiles for other weights with the same loss and metrics, which need no config."""
        loss = self.loss
        self._compile_in_keras(optimizer, self._keras_options())
        self.loss = loss

    def get_compile_config(self) -> dict[str, Any]:
        # LoRA is stored merged, and its optimizer would fit nothing in the loaded model.
        config = {} if lora_layers(self) else super().get_compile_config()
        if not (config and self.objective):
            return config
        return config | self.objective.options() | {"jit_compile": self._jit_compile_argument}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            self.optimizer.build(self.trainable_variables)

    @property
    def metrics(self) -> list[keras.Metric]:
        return super().metrics + (self.objective.trackers if self.objective else [])

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`. Callbacks with an `on_train_error` method hear of an exception."""
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        self._check_class_weight(given.get("class_weight"))
        if given.get("class_weight") and len(getattr(given.get("x"), "element_spec", ())) == 3:
            given["x"] = _with_class_weight(given["x"], given.pop("class_weight"))
        callbacks = as_list(given.get("callbacks"))
        objective = self.objective
        gains = objective and objective.is_stock and not objective.fixed_shapes
        if gains and self.count_params() > 1e6:
            hint_at_tuning()
        for callback in callbacks:
            if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor"):
                callback.mode = _BETTER.get(callback.monitor.removeprefix("val_"), "auto")
            if isinstance(callback, _SET_THE_RATE) and self.compiled:
                _check_rate_is_free(self.optimizer, type(callback).__name__)
        try:
            return super().fit(**given)
        except BaseException:
            for callback in callbacks:
                if hasattr(callback, "on_train_error"):
                    callback.on_train_error()
            raise

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._check_class_weight(args[3] if len(args) > 3 else kwargs.get("class_weight"))
        return super().train_on_batch(*args, **kwargs)

    def _check_class_weight(self, class_weight: Any) -> None:
        if class_weight is not None and self.objective and self.has_token_targets:
            raise InputError(
                "`class_weight` would weigh whole rows, not tokens. Pass a `sample_weight` in the "
                "shape of the targets instead, such as weight_of_each_id[targets]."
            )

    def make_train_function(self, force: bool = False) -> Any:
        is_new = force or self.train_function is None
        super().make_train_function(force)
        if is_new and BACKEND == "tensorflow" and not self._overrides("train_step"):
            self.train_function = quick_to_start(self, self.train_function, trains=True)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        is_new = force or self.test_function is None
        super().make_test_function(force)
        if is_new and BACKEND == "tensorflow" and not self._overrides("test_step"):
            self.test_function = quick_to_start(self, self.test_function, trains=False)
        return self.test_function

    def train_step(self, *args: Any) -> Any:
        is_ours = self.objective and not self._takes_keras_step
        step = _steps.train_step(self.objective, *args) if is_ours else super().train_step(*args)
        return _steps.logs_for_strategy(step) if BACKEND == "tensorflow" else step

    def test_step(self, *args: Any) -> Any:
        is_ours = self.objective and not self._takes_keras_step
        step = _steps.test_step(self.objective, *args) if is_ours else super().test_step(*args)
        return _steps.logs_for_strategy(step) if BACKEND == "tensorflow" else step

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss of logits `y_pred`, for a training loop of your own.

        Under a strategy it is this replica's share, so the gradients add up to one device's.
        """
        if not self.objective or y is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        batch = self.objective.batch(({} if x is None else x, y, sample_weight))
        return evened_out(self.objective.loss_of(y_pred, batch, batch.totals()))

    def compute_metrics(
        self, x: Any, y: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Updates the compiled metrics with the real targets, and returns them all."""
        if not self.objective or y is None:
            return super().compute_metrics(x, y, y_pred, sample_weight)
        batch = self.objective.batch(({} if x is None else x, y, sample_weight))
        self.objective.feed_metrics(batch, y_pred)
        own = ops.stack([self.objective.count_correct(y_pred, batch), ops.sum(batch.real)])
        correct, count = ops.unstack(sum_over_replicas(own), 2)
        self.objective.update_trackers(correct, count, replica_count())
        return self.get_metrics_result()

    def _real_targets(self, inputs: Any, targets: Tensor) -> Tensor:
        """(batch,) or, with token targets, (batch, length): which targets count.

        A row without a real token only fills a batch up.
        """
        rank, mask = min(2 if self.has_token_targets else 1, len(targets.shape)), None
        with contextlib.suppress(InputError):  # `compute_loss` may be given no inputs.
            mask = self._input_mask(inputs)
        real = ops.ones(ops.shape(targets)[:rank], "bool")
        if mask is None:
            return real
        if rank == 1:
            return ops.logical_and(real, ops.any(mask, axis=1))
        # One row of the mask may serve all, and a user's loss may take targets of another length.
        mask = ops.logical_and(real[:, :1], mask)
        return where_alike(ops.cast(mask, "float32"), real, 1.0) > 0

    def _input_mask(self, inputs: Any) -> Tensor | None:
        """(batch, length): True at the real tokens of the sequence that the outputs follow."""
        raise NotImplementedError

    def _id_count(self) -> int | None:
        """How many logits there are for a target's id to choose among, if any."""
        return None

    def _overrides(self, *methods: str) -> bool:
        modules = (getattr(type(self), name).__module__ for name in methods)
        return not all(module.startswith("keras_transformer.") for module in modules)

    @property
    def _takes_keras_step(self) -> bool:
        return self._overrides("compute_loss", "compute_metrics")

    def _treats_rows_apart(self) -> bool:
        """Whether a batch in parts is sure to give the whole batch's update."""
        layers = [self, *(layer for _, layer in named_sublayers(self))]
        return not (self._overrides("call") or any(each.activity_regularizer for each in layers))

    def input_specs(self) -> Any:
        raise NotImplementedError

    def _example_targets(self) -> Tensor | None:
        """Targets of the built-in loss for one row of one token."""
        return None

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's private hook averages the replicas' first batches to learn their shapes.

        That fails when they differ in size, and between workers. There is no public way round it.
        """
        strategy = getattr(self, "distribute_strategy", None)  # Only TensorFlow's models have one.
        is_stock = self.objective and self.objective.is_stock
        if is_stock and (targets := self._example_targets()) is not None:
            data_batch = (keras.tree.map_structure(_example_of, self.input_specs()), targets)
        elif iterator is not None and strategy and strategy.num_replicas_in_sync > 1:
            data_batch = first_part(strategy, iterator)
        super()._maybe_symbolic_build(iterator if data_batch is None else None, data_batch)


def as_list(callbacks: Any) -> list:
    return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])


def _loss_weight(loss_weights: Any) -> float:
    weights = [1.0] if loss_weights is None else keras.tree.flatten(loss_weights)
    if len(weights) != 1:
        raise InputError(f"`loss_weights` must be one number, but is {loss_weights!r:.80}.")
    check_number(-float("inf"), loss_weights=weights[0])
    return float(weights[0])


def _with_class_weight(dataset: Any, class_weight: dict[int, float]) -> Any:
    """Keras refuses a `tf.data.Dataset` that has sample weights, as ours of fixed shapes do."""

    def weighted(inputs: Any, targets: Tensor, weights: Tensor) -> tuple:
        import tensorflow as tf  # On any backend, a dataset holds its tensors.

        has_columns = len(targets.shape) > 1 and targets.shape[-1] != 1
        labels = tf.argmax(targets, -1) if has_columns else tf.reshape(targets, tf.shape(weights))
        for label, weight in class_weight.items():
            weights = tf.where(tf.cast(labels, "int32") == int(label), weights * weight, weights)
        return inputs, targets, weights

    return dataset.map(weighted)


def _check_rate_is_free(optimizer: keras.Optimizer, callback: str) -> None:
    """Keras would fail only when the callback first acts, which may be hours later."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(inner.learning_rate, keras.Variable):
        raise InputError(
            f"{callback} sets the learning rate, but the optimizer follows a schedule, as the "
            "default one does. Compile with a plain rate, such as keras.optimizers.Adam(1e-4)."
        )


def _example_of(spec: keras.InputSpec) -> Tensor:
    return ops.ones(tuple(size or 1 for size in spec.shape), spec.dtype)
