"""Checkpoints: everything that a run needs to go on exactly where it was.

Each is a NumPy `.npz` archive, whose checksums reveal damage. It holds `format_version`, `step`,
and the arrays `weights/N`, `random/N` and `optimizer/N` in the order of Keras's variables.
With LoRA the frozen weights are left out, and `base` is their checksum. That is version 2.
"""

import contextlib
import logging
import math
import re
import signal
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend.hardware import assign
from keras_transformer.errors import InputError, TrainingError, TrainingInterrupted, check_at_least
from keras_transformer.files import DRAFT_PREFIX, PathLike, replacing_file
from keras_transformer.layers.lora import has_factors_by_head
from keras_transformer.layers.sublayers import lora_layers
from keras_transformer.models.copies import checksum_of
from keras_transformer.models.lora import base_weights, use_keras_lora
from keras_transformer.training.callbacks import Logs, StepCallback
from keras_transformer.training.interrupts import HeldSignals
from keras_transformer.training.strategy import is_chief, sum_over_workers
from keras_transformer.waiting import waiting

_LOG = logging.getLogger("keras_transformer")
FORMAT_VERSION = 2
# What reading a truncated or overwritten archive raises.
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, OSError, NotImplementedError, ValueError)


class Checkpoints(StepCallback):
    """Saves weights, optimizer and dropout state atomically, for any compiled and built model.

    Call `restore` before `fit`, and start the data at the step that it returns. Ctrl-C and SIGTERM
    save and raise `KeyboardInterrupt`. A NaN loss raises `TrainingError` and saves nothing.

    Of a model with LoRA it leaves the frozen weights out, so `restore` needs a model that has them.

    Args:
        folder: Where the checkpoints go. Only the chief worker writes.
        every: Steps between checkpoints. There is also one when training ends.
        keep: How many to keep; at least 2, so that a damaged one has a forerunner.
    """

    every: int

    def __init__(self, folder: PathLike, every: int = 1000, *, keep: int = 5) -> None:
        super().__init__(every)
        check_at_least(1, every=every or 0, keep=keep)
        self._store = CheckpointStore(Path(folder))
        self._keep = keep
        self._saved_step: int | None = None
        self._signals = HeldSignals()

    def restore(self, model: Any) -> int:
        """Loads the newest sound checkpoint into a compiled model. Returns its step, or 0."""
        if not (model.compiled and model.built):
            raise InputError("`restore` needs a model that is built and compiled.")
        steps = self._store.steps()
        step = next((step for step in reversed(steps) if self._store.is_sound(step)), 0)
        if steps and not step:
            raise InputError(f"Every checkpoint in {self._store.folder} is damaged.")
        for damaged in (each for each in steps if each > step):
            path = self._store.path(damaged)
            _LOG.warning("%s is damaged; going back to step %d.", path, step)
            if is_chief():
                path.replace(path.with_suffix(".damaged"))
        strategy = getattr(model, "distribute_strategy", None)
        workers, total = sum_over_workers(strategy, [1, step])
        if total != workers * step:
            raise InputError(f"The workers see different checkpoints: share {self._store.folder}.")
        if step:
            with strategy.scope() if strategy else contextlib.nullcontext():
                if self._store.base(step) is None and not _has_keras_lora(model):
                    use_keras_lora(model)  # The first format has no other, if it has any.
                if not model.optimizer.built:
                    model.optimizer.build(model.trainable_variables)
                self._store.restore(model, step)
        self.step = self._saved_step = step
        return step

    def average(self, model: Any) -> list[int]:
        """Gives a model the mean weights of the last `keep` checkpoints. Returns their steps."""
        steps = [
            step for step in self._regular_steps()[-self._keep :] if self._store.is_sound(step)
        ]
        if not steps:
            raise InputError(f"There is no checkpoint in {self._store.folder} to average.")
        self._store.average(model, steps)
        return steps

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        newest = max(self._store.steps(), default=0)
        if newest > (self.step or 0):
            raise InputError(
                f"{self._store.folder} has a checkpoint of step {newest}. "
                "Call `restore(model)` to go on from it, or choose another folder."
            )
        # Kept, because on JAX each use of `self.model` copies the training state back.
        self._strategy = getattr(self.model, "distribute_strategy", None)
        self._signals.hold(hears_of_errors=hasattr(self.model, "objective"))  # As our models have

    def on_train_error(self) -> None:
        """Gives Ctrl-C and SIGTERM back. The `fit` of our models calls it on an exception."""
        self._signals.release()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        try:
            super().on_train_batch_end(batch, logs)
        except BaseException:
            self._signals.release()
            raise

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._signals.note_step()

    def on_train_end(self, logs: Logs | None = None) -> None:
        try:
            self._act(self.step or 0, {})
            self._stop_if_signalled(self.step or 0)
        finally:
            self._signals.release()

    def _after_step(self, step: int, logs: Logs) -> None:
        self._signals.note_step()
        if not math.isfinite(float(logs.get("loss", 0))):
            raise TrainingError(
                f"The loss is NaN or infinite at step {step}. {self._store.kept()} "
                "Try a lower learning rate or gradient clipping. Under XLA or on a GPU, a token id "
                "past the model's vocabulary also gives this loss: check that the data was encoded "
                "with the model's tokenizer."
            )
        self._stop_if_signalled(step)

    def _stop_if_signalled(self, step: int) -> None:
        (signals,) = sum_over_workers(self._strategy, [self._signals.received])
        if signals:
            self._act(step, {})
            raise TrainingInterrupted(
                f"Interrupted. Step {step} is saved, and the same command resumes from it.",
                self._signals.received or signal.SIGTERM,
            )

    def _act(self, step: int, logs: Logs) -> None:
        if step != self._saved_step and is_chief():
            self._store.save(self.model, step)
            self._store.remove_all_but(set(self._regular_steps()[-max(self._keep, 2) :]))
        self._saved_step = step

    def _regular_steps(self) -> list[int]:
        """The newest, and those on the grid: an interruption does not change what is averaged."""
        steps = self._store.steps()
        on_grid = [step for step in steps[:-1] if step % self.every < self._stride]
        return (on_grid or steps[-2:-1]) + steps[-1:]


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.npz"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)\.npz", file.name) for file in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    @waiting("Saving a checkpoint")
    def save(self, model: Any, step: int) -> None:
        # A run that began with Keras's own LoRA stays in the format that it began in.
        base = [] if _has_keras_lora(model) else base_weights(model)
        header: dict[str, Any] = {"format_version": 1, "step": step}
        if base:
            header |= {"format_version": 2, "base": checksum_of(base)}
        arrays = {
            name: ops.convert_to_numpy(each) for name, each in _variables(model, base).items()
        }
        if not all(
            np.isfinite(arrays[name]).all() for name in arrays if name.startswith("weights/")
        ):
            raise TrainingError(f"The weights are NaN or infinite at step {step}. {self.kept()}")
        try:
            with replacing_file(self.path(step)) as draft, draft.open("wb") as stream:
                np.savez(stream, **header, **arrays)
        except OSError as error:
            raise TrainingError(
                f"Could not write the checkpoint of step {step}: {error.strerror}. {self.kept()}"
            ) from None

    def restore(self, model: Any, step: int) -> None:
        """Changes no variable unless the whole file is sound and fits the model."""
        arrays = self._read(step)
        variables = _variables(model, self._checked_base(model, step))
        self._check_fit(step, variables, arrays)
        for name, variable in variables.items():
            assign(variable, arrays[name])

    def average(self, model: Any, steps: list[int]) -> None:
        """Gives the model the mean of the weights that these checkpoints hold."""
        variables = _weights(model, self._checked_base(model, steps[-1]))
        totals: dict[str, Any] = dict.fromkeys(variables, 0)
        for step in steps:
            arrays = self._read(step, "weights/")
            self._check_fit(step, variables, arrays)
            for name, array in arrays.items():
                totals[name] = totals[name] + array.astype(np.float64)
        for name, variable in variables.items():
            assign(variable, (totals[name] / len(steps)).astype(np.float32))

    def base(self, step: int) -> str | None:
        """The checksum of the weights that a checkpoint leaves out, if it leaves any out."""
        with np.load(self.path(step)) as archive:
            return str(archive["base"]) if "base" in archive else None

    def is_sound(self, step: int) -> bool:
        """Whether the file is whole, and is not another step's under this one's name."""
        try:
            with zipfile.ZipFile(self.path(step)) as archive:
                return archive.testzip() is None and np.load(archive.open("step.npy")) == step
        except _DAMAGE:
            return False

    def remove_all_but(self, steps: set[int]) -> None:
        for file in [
            *self.folder.glob(f"{DRAFT_PREFIX}step-*"),
            *map(self.path, set(self.steps()) - steps),
        ]:
            file.unlink()

    def kept(self) -> str:
        steps = self.steps()
        return (
            f"The checkpoint of step {steps[-1]} is kept."
            if steps
            else "There is no checkpoint yet."
        )

    def _checked_base(self, model: Any, step: int) -> list[Any]:
        """The model's weights that the checkpoint leaves out."""
        if not (stored := self.base(step)):
            return []
        if not (base := base_weights(model)):
            raise InputError(
                f"{self.path(step)} holds only LoRA's updates. Call `enable_lora` on the model "
                "that the run began with, and restore that."
            )
        if checksum_of(base) != stored:
            raise InputError(
                f"{self.path(step)} holds only what LoRA trains, and this model's frozen weights "
                "are not those that it was trained with. Start from the same model as then."
            )
        return base

    def _check_fit(self, step: int, variables: dict[str, Any], arrays: dict[str, Any]) -> None:
        for name in sorted(variables.keys() | arrays.keys()):
            needed = tuple(variables[name].shape) if name in variables else "nothing"
            stored = arrays[name].shape if name in arrays else "nothing"
            if needed != stored:
                raise InputError(
                    f"{self.path(step)} is of another model or optimizer: "
                    f"it has {stored} as {name}, where this one has {needed}."
                )

    def _read(self, step: int, prefix: str = "") -> dict[str, np.ndarray]:
        with np.load(self.path(step)) as archive:
            if archive["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self.path(step)} is from a later release. Upgrade keras3-transformer."
                )
            return {
                name: archive[name] for name in archive if "/" in name and name.startswith(prefix)
            }


def _has_keras_lora(model: Any) -> bool:
    return any(map(has_factors_by_head, lora_layers(model).values()))


def _weights(model: Any, left_out: list[Any]) -> dict[str, Any]:
    ids = {id(weight) for weight in left_out}
    return {f"weights/{n}": each for n, each in enumerate(model.weights) if id(each) not in ids}


def _variables(model: Any, left_out: list[Any]) -> dict[str, Any]:
    weight_ids = {id(weight) for weight in model.weights}
    groups = {
        "random": [variable for variable in model.variables if id(variable) not in weight_ids],
        "optimizer": model.optimizer.variables,
    }
    return _weights(model, left_out) | {
        f"{group}/{n}": each for group, members in groups.items() for n, each in enumerate(members)
    }
