"""Choosing the model that a training folder offers: the best by validation, or else the last."""

import hashlib
import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
from matplotlib.figure import Figure

from keras_transformer.errors import InputError
from keras_transformer.files import PathLike
from keras_transformer.formats import settings_file
from keras_transformer.models.copies import copy_trained
from keras_transformer.options.training import TrainingConfig
from keras_transformer.tasks.folder import (
    CHECKPOINT_CONFIG_FILE,
    MODEL_FILE,
    NOT_THE_RUNS,
    check_replaceable,
    read_if_ours,
    settings_path,
    write_settings,
)
from keras_transformer.tasks.model_folder import (
    contents_of,
    exact_dtype,
    has_sound_model,
    write_model_folder,
)
from keras_transformer.tasks.plots import save_figure
from keras_transformer.tasks.task import Task
from keras_transformer.tasks.texts import LineWarning
from keras_transformer.tasks.trainer import Plan, Sampler, Validator
from keras_transformer.tokenizers.stored import write_tokenizer
from keras_transformer.training.callbacks import Logs, StepCallback, say
from keras_transformer.training.checkpoints import Checkpoints
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.strategy import is_chief, sum_over_workers
from keras_transformer.training.tensorboard_files import EventLog
from keras_transformer.waiting import waiting

_EARLIER = "the earlier best"


class ModelSelection(StepCallback):
    """At each checkpoint: validates, stores the model if it is the best so far, and may stop.

    Args:
        folder: Its record keeps the validation scores, so that they outlive an interruption.
        candidate: A task with a spare model, which receives the weights to judge.
        plan: It says how often there is a checkpoint.
        config: It has the patience, and whether TensorBoard gets scores, pictures and samples.
        validator: None without validation text.
        sampler: Shows what the model writes at each checkpoint.
    """

    def __init__(
        self,
        folder: TrainingFolder,
        candidate: Task[Any],
        plan: Plan,
        config: TrainingConfig,
        validator: Validator | None,
        sampler: Sampler | None,
    ) -> None:
        super().__init__(plan.recipe.checkpoint_every)
        self._folder, self._candidate, self._patience = folder, candidate, config.patience
        self._is_held_out = plan.text.is_held_out
        logs = folder.logs if config.tensorboard else None
        self._validation = validation = Validation(validator, logs) if validator else None
        self._pictures = Pictures(logs) if logs else None
        self._samples = Samples(sampler, logs) if sampler and logs else None
        text = validation.digest() if validation else None
        if validation is None and folder.record["validations"]:
            raise InputError(
                f"The model in {folder.path} was chosen by validation, and resuming without "
                "validation text would overwrite it. Give that text again."
            )
        settings, is_sound = settings_path(folder.path), has_sound_model(folder.path)
        is_other_text = folder.record.get("validation_text") != text
        self._is_users_model = bool(settings and read_if_ours(settings).get(NOT_THE_RUNS))
        self._has_earlier_best = bool(
            is_other_text and folder.record["validations"] and settings and is_sound
        )
        # Scores on other text do not compare, and those of a lost model protect nothing.
        if is_other_text or self._is_users_model or not is_sound:
            folder.record["validations"] = {}
        folder.record["validation_text"] = text
        self._scores: dict[str, list[float]] = folder.record["validations"]

    def is_out_of_patience(self) -> bool:
        steps = [name for name in self._scores if name.startswith("step")]
        if not (self._patience and steps):
            return False
        return len(steps) - 1 - steps.index(max(steps, key=self._rank)) >= self._patience

    def begin(self, model: keras.Model, step: int, is_trained: bool) -> None:
        """Stores what a resumed run will need. A model that starts trained is a candidate."""
        self.step = step
        if not is_chief():
            return
        check_replaceable(self._folder.path, self._candidate.tokenizer)
        self._keep_earlier_model()
        write_tokenizer(self._folder.path, self._candidate.tokenizer)
        self._folder.record["model_files"] = self._model_files()
        self._folder.save_record()
        is_due = self.every and step % self.every == 0  # A kill may have come before its turn.
        if is_due and (step or (is_trained and self._validation)):
            self._consider(step, model)

    def finish(self, model: keras.Model, checkpoints: Checkpoints) -> None:
        """Lets the last weights and the average of the last checkpoints compete."""
        if not is_chief():
            copy_trained(model, self._candidate.model)
            return
        if self.is_out_of_patience():
            say(f"Stopping early: no better validation in the last {self._patience}.")
        self._consider(self.step or 0, model)
        if self._validation:
            steps = checkpoints.average(self._candidate.model)
            name = f"the average of steps {', '.join(map(str, steps))}"
            if len(steps) > 1 and name not in self._scores:
                self._judge(name, self._validation.evaluate(self._candidate, None))
        contents = contents_of(self._candidate)
        write_settings(self._folder.path, contents.task, contents.settings)  # They may be new.
        if not self._validation:
            say(f"The model in {self._folder.path} is step {self.step}.")
            return
        scores = zip(self._validation.validator.ranking, self._scores[self._best()], strict=True)
        say(
            f"The model in {self._folder.path} is {self._best()}. On the "
            f"{'held-out' if self._is_held_out else 'validation'} text it has "
            f"{' and '.join(f'{name} {score:.4g}' for name, score in scores)}."
        )

    def _keep_earlier_model(self) -> None:
        """One that this run's scores do not describe, and that it may therefore replace."""
        if self._is_users_model:
            say(f"The model that was saved over this run's is kept in {self._folder.keep_model()}.")
        elif self._has_earlier_best and self._validation:
            kept = self._folder.keep_model()
            say(
                "The validation text is another, or is read or scored in another way. The best "
                f"model so far competes on it, and is also kept in {kept}."
            )
            earlier = type(self._candidate).load(kept, dtype=exact_dtype())
            earlier.model.jit_compile = self._candidate.model.jit_compile
            self._judge(_EARLIER, self._validation.evaluate(earlier, None))

    def _model_files(self) -> list[str]:
        """A run writes some before it has a whole model, whose settings would vouch for them."""
        task = self._candidate
        config = [CHECKPOINT_CONFIG_FILE] if task.checkpoint_config else []
        return [MODEL_FILE, settings_file(task.name), *task.tokenizer.files, *config]

    @waiting("Saving the model")
    def _store(self) -> None:
        write_model_folder(self._folder.path, contents_of(self._candidate))

    def _consider(self, step: int, model: keras.Model) -> None:
        if f"step {step}" in self._scores:
            return
        copy_trained(model, self._candidate.model)
        if self._validation is None:
            self._store()
        else:
            self._judge(f"step {step}", self._validation.evaluate(self._candidate, step))
            if self._pictures:
                self._pictures.draw(self._validation.validator.figures(self._candidate), step)
        if self._samples:
            self._samples.show(self._candidate, step)

    def _act(self, step: int, logs: Logs) -> None:
        if is_chief():
            self._consider(step, self.model)
        strategy = getattr(self.model, "distribute_strategy", None)
        if sum_over_workers(strategy, [int(is_chief() and self.is_out_of_patience())])[0]:
            self.model.stop_training = True

    def _judge(self, name: str, result: Any) -> None:
        assert self._validation
        validator = self._validation.validator
        self._scores[name] = [getattr(result, score) for score in validator.ranking]
        is_best = self._best() == name
        if is_best and name != _EARLIER:  # That one is stored already.
            self._store()
        self._folder.save_record()
        say(f"Validation of {name}: {validator.describe(result)}{' (best)' if is_best else ''}")

    def _best(self) -> str:
        """Held-out text is short, so its scores often tie. The later model has learned more."""
        return max(reversed(self._scores) if self._is_held_out else self._scores, key=self._rank)

    def _rank(self, name: str) -> list[float]:
        assert self._validation
        signs = self._validation.validator.ranking.values()
        return [sign * score for sign, score in zip(signs, self._scores[name], strict=True)]


class Validation:
    def __init__(self, validator: Validator, log_dir: PathLike | None) -> None:
        self.validator = validator
        self._log = EventLog(None if log_dir is None else Path(log_dir, "validation"))

    def digest(self) -> str:
        """Scores compare only under the same one."""
        content = repr(self.validator.examples) + self.validator.method
        return hashlib.sha256(content.encode()).hexdigest()

    @waiting("Validating")
    def evaluate(self, task: Task[Any], step: int | None) -> Any:
        """Scores a task. The result is logged if it belongs to a step."""
        # A model in training loses spans, and the user can do nothing about that.
        with warnings.catch_warnings(action="ignore", category=LineWarning):
            result = self.validator.evaluate(task)
            if step is not None and self._log.enabled:
                scores = {n: x for n, x in vars(result).items() if isinstance(x, int | float)}
                self._log.scalars(step, scores)
                for tag, (header, *rows) in self.validator.tables(task).items():
                    self._log.table(step, tag, header, rows)
        return result


class Samples:
    """Logs a sampler's tables in the run "samples"."""

    def __init__(self, sampler: Sampler, log_dir: PathLike) -> None:
        self._sampler, self._log = sampler, EventLog(Path(log_dir, "samples"))
        self._shown: int | None = None

    @waiting("Writing samples")
    def show(self, task: Task[Any], step: int) -> None:
        if step != self._shown:  # The last step may be a checkpoint's too.
            for tag, (header, *rows) in self._sampler(task).items():
                self._log.table(step, tag, header, rows)
        self._shown = step


class Pictures:
    """Logs each figure in the run that its tag starts with, such as "attention"."""

    def __init__(self, log_dir: PathLike) -> None:
        self._log_dir, self._logs = log_dir, dict[str, EventLog]()

    def draw(self, figures: Iterable[tuple[str, Figure]], step: int) -> None:
        for tag, figure in figures if is_chief() else ():
            run, png = tag.partition("/")[0], io.BytesIO()
            log = self._logs.setdefault(run, EventLog(Path(self._log_dir, run)))
            save_figure(figure, png)
            log.image(step, tag, png.getvalue(), figure.canvas.get_width_height())
