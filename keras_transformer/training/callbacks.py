"""Callbacks that act by step and show how training goes, for any model."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_transformer.errors import InputError, check_at_least
from keras_transformer.files import PathLike
from keras_transformer.layers.sublayers import named_sublayers
from keras_transformer.models.base import BaseModel
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.optimization.objective import Objective
from keras_transformer.tokenizers.vocabulary import Vocabulary
from keras_transformer.training.tensorboard_files import EventLog, write_projector
from keras_transformer.waiting import waiting

Logs = dict[str, Any]
_SMOOTHING = 0.95
_SECONDS_BETWEEN_LOG_LINES = 30
_STEPS_BETWEEN_PROJECTIONS = 1000


class StepCallback(keras.callbacks.Callback):
    """Counts batches in `step`, from the optimizer's count unless `step` is set beforehand."""

    def __init__(self, every: int | None) -> None:
        super().__init__()
        check_at_least(1, every=every)
        self.every = every
        self.step: int | None = None
        self._stride = 1
        self._first_batch = self._updates_before = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._stride = self.model.steps_per_execution
        if self.step is None:
            self.step = self._updates()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._first_batch = batch
        self._updates_before = self._updates() if self._stride > 1 else 0

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        previous = self.step or 0
        self.step = previous + (self._batches_done() if self._stride > 1 else 1)
        self._after_step(self.step, {} if logs is None else logs)
        if self.every and self.step // self.every > previous // self.every:
            self._act(self.step, {} if logs is None else logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self.every:
            self._act(self.step or 0, {} if logs is None else logs)

    def _batches_done(self) -> int:
        """With `steps_per_execution`, the last run of an epoch may be short."""
        optimizer = self.model.optimizer
        may_skip = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if not (may_skip or optimizer.gradient_accumulation_steps):
            return self._updates() - self._updates_before
        left = (self.params.get("steps") or math.inf) - self._first_batch
        return int(min(self._stride, left))

    def _updates(self) -> int:
        return int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))

    def _after_step(self, step: int, logs: Logs) -> None:
        """Runs after every step."""

    def _act(self, step: int, logs: Logs) -> None:
        """Runs each `every` steps or, if that is None, at the end of each epoch."""


class Progress(StepCallback):
    """A bar with loss, tokens a second and time left. In a log file, a line now and then."""

    def __init__(self, total_steps: int) -> None:
        super().__init__(every=None)
        self._total_steps = total_steps
        self._bar: tqdm | None = None
        self._loss = self._count = self._seconds = self._began = 0.0
        self._first_step = contextlib.ExitStack()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        super().on_train_batch_begin(batch)
        if batch == 0:
            self._first_step.enter_context(waiting("Building the training step, and running it"))
        self._began = time.perf_counter()

    def close(self) -> None:
        self._first_step.close()
        if self._bar is not None:
            self._bar.close()

    def _after_step(self, step: int, logs: Logs) -> None:
        self._first_step.close()
        # Only the built-in loss counts tokens.
        count, unit = (float(logs["tokens"]), "tokens") if "tokens" in logs else (1.0, "steps")
        self._loss = _SMOOTHING * self._loss + float(logs["loss"]) * count
        self._count = _SMOOTHING * self._count + count
        self._seconds = _SMOOTHING * self._seconds + time.perf_counter() - self._began
        speed = f"{self._count / self._seconds:,.{0 if unit == 'tokens' else 2}f} {unit}/s"
        facts = f"loss {self._loss / self._count:.3f}, {speed}"
        if self._bar is not None:
            self._bar.set_postfix_str(facts, refresh=False)
            self._bar.update()
            return
        # The first step builds the graph, and would spoil the speed and the time left.
        self._loss = self._count = self._seconds = 0.0
        on_terminal = sys.stderr.isatty()
        self._bar = tqdm(
            initial=step,
            total=self._total_steps,
            smoothing=0,
            miniters=1,
            mininterval=0.2 if on_terminal else _SECONDS_BETWEEN_LOG_LINES,
            bar_format=("{percentage:3.0f}%|{bar}| " if on_terminal else "")
            + "step {n}/{total}{postfix}, {remaining} left"
            + ("" if on_terminal else "\n"),
        )


def say(message: str) -> None:
    """Prints a line without tearing the bar."""
    if sys.stderr.isatty():
        tqdm.write(message)
    else:
        print(message, flush=True)


class TensorBoard(StepCallback):
    """Logs the loss, the metrics, the learning rate and tokens a second by step, for any model.

    Args:
        log_dir: Gets the run "train", and "validation" for each `val_` value of an epoch.
        every: Steps between points. With a built-in loss each point is the mean of those steps,
            and otherwise Keras's mean of the epoch so far.
        tokenizer: With it, the projector gets the token embeddings and their names, every 1,000
            steps and at the end.
    """

    def __init__(
        self, log_dir: PathLike, every: int = 20, *, tokenizer: Vocabulary | None = None
    ) -> None:
        super().__init__(every)
        self._run, self._tokenizer = Path(log_dir, "train"), tokenizer
        self._log, self._validation_log = EventLog(self._run), EventLog(Path(log_dir, "validation"))
        self._steps: list[Logs] = []
        self._seconds = self._began = 0.0
        self._projected = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self._projected = self.step or 0
        if self._tokenizer and self.model.built:  # To refuse it now, and not after the training
            token_embedding(self.model, self._tokenizer)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        super().on_train_batch_begin(batch)
        self._began = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        values = _numbers(logs or {}, "val_")
        if "token_accuracy" in values:
            values.pop("tokens", None)
        if values:  # Under the tags of the training curves, so that both are in one chart
            self._validation_log.scalars(self.step or 0, self._with_usual_names(values))

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._steps:
            self._act(self.step or 0, {})
        self._project()

    def _after_step(self, step: int, logs: Logs) -> None:
        self._steps.append(_numbers(logs))
        self._seconds += time.perf_counter() - self._began
        if step >= self._projected + _STEPS_BETWEEN_PROJECTIONS:
            self._project()

    def _act(self, step: int, logs: Logs) -> None:
        values = dict(self._steps[-1])
        objective = getattr(self.model, "objective", None)
        if isinstance(objective, Objective) and objective.logs_each_step:
            has_tokens = "tokens" in values
            weights = [each.get("tokens", 1.0) for each in self._steps]
            own = {"loss", "token_accuracy" if has_tokens else "accuracy"}
            for name in values.keys() & own if sum(weights) else ():
                values[name] = np.average([each[name] for each in self._steps], weights=weights)
            if has_tokens:
                del values["tokens"]
                values["tokens_per_second"] = sum(weights) / self._seconds
        values["learning_rate"] = float(
            keras.ops.convert_to_numpy(self.model.optimizer.learning_rate)
        )
        self._log.scalars(step, self._with_usual_names(values))
        self._steps, self._seconds = [], 0.0

    def _with_usual_names(self, values: dict[str, float]) -> dict[str, float]:
        if "token_accuracy" not in values:
            return values
        values.setdefault("accuracy", values.pop("token_accuracy"))
        objective = self.model.objective if isinstance(self.model, LanguageModel) else None
        if objective and not objective.label_smoothing:
            values.setdefault("perplexity", math.exp(min(values["loss"], 80)))  # Within float32
        return values

    def _project(self) -> None:
        self._projected = self.step or 0
        if self._tokenizer and self._log.enabled:
            embedding = token_embedding(self.model, self._tokenizer)
            write_projector(self._run, embedding, self._tokenizer)


def _numbers(logs: Logs, prefix: str = "") -> dict[str, float]:
    """Those with the prefix, without it. A value for each class gives a curve for each."""
    numbers = {}
    for name, value in logs.items():
        array = np.ravel(value if np.isscalar(value) else keras.ops.convert_to_numpy(value))
        if name.startswith(prefix) and array.dtype.kind not in "OSU":
            for index, number in enumerate(array):
                suffix = f"/{index}" if array.size > 1 else ""
                numbers[name.removeprefix(prefix) + suffix] = float(number)
    return numbers


def token_models(model: keras.Model) -> list[Any]:
    """Our models of tokens in it, itself included, without any heads."""
    ours = (each for each in _layers_in(model) if isinstance(each, BaseModel))
    return [each for each in ours if getattr(each, "token_embedding", None) is not None]


def token_embedding(model: keras.Model, tokenizer: Vocabulary) -> keras.layers.Embedding:
    """The smallest table with a row for each piece. That of one of our models goes first."""
    tables = [each.token_embedding for each in token_models(model)] or [
        each for each in _layers_in(model) if isinstance(each, keras.layers.Embedding)
    ]
    fitting = [each for each in tables if each.input_dim >= tokenizer.vocabulary_size]
    if not fitting:
        raise InputError(
            f"`tokenizer` has {tokenizer.vocabulary_size} pieces, but the model {model.name!r} has "
            "no embedding of tokens with so many rows."
        )
    return min(fitting, key=lambda each: each.input_dim)


def _layers_in(model: keras.Model) -> list[keras.Layer]:
    def walk(layer: keras.Layer) -> Iterator[keras.Layer]:
        yield layer
        if isinstance(layer, keras.Model):
            children = layer.layers
        else:
            children = [each for _, each in named_sublayers(layer)]
        for child in children:
            yield from walk(child)

    return list({id(layer): layer for layer in walk(model)}.values())
