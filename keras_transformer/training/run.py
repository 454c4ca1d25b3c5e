"""A training run from start to end."""

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_transformer.backend import BACKEND
from keras_transformer.backend.hardware import OUT_OF_MEMORY
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.dataset import as_dataset
from keras_transformer.models.copies import portable_copy
from keras_transformer.models.presets import Recipe
from keras_transformer.models.transformer import Transformer
from keras_transformer.training.checkpoint_store import CheckpointStore
from keras_transformer.training.checkpoints import Checkpoints
from keras_transformer.training.config import TrainingConfig
from keras_transformer.training.config_rules import DROPOUT_OPTIONS, check_config, recipe_of
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.identity import run_facts
from keras_transformer.training.monitors import TensorBoard
from keras_transformer.training.preparation import (
    find_tokenizer,
    model_arguments,
    open_corpora,
    token_batches,
    with_defaults,
)
from keras_transformer.training.progress import Progress, say
from keras_transformer.training.selection import ModelSelection
from keras_transformer.training.strategy import choose_devices, is_chief
from keras_transformer.training.validation import AttentionPictures, Validation
from keras_transformer.translation.translator import Translator
from keras_transformer_runtime.errors import InputError, TrainingError
from keras_transformer_runtime.tokenizer import Tokenizer

_PICTURED_TOKENS = 24


def train(config: TrainingConfig) -> Translator:
    """Trains a model into `config.output`, or resumes the run there, and returns the best model.

    Raises:
        InputError: An option or a file cannot be used.
        TrainingError: The loss became NaN, memory ran out, or a file could not be written.
        KeyboardInterrupt: Ctrl-C or SIGTERM came, and a checkpoint was saved.
    """
    check_config(config)
    devices = choose_devices()  # First: workers must meet before TensorFlow runs anything.
    parent = Translator.load(config.init_from) if config.init_from else None
    config = with_defaults(config, parent)
    check_config(config)  # The parent may have brought another preset.
    arguments = model_arguments(config, parent)
    corpus, validation = open_corpora(config)
    recipe = recipe_of(config)

    with _opened(config.output) as folder:
        if parent and folder.record.get("format_version") == 1:
            del folder.record["identity"]["`preset`"]  # It was the parent's, whichever was given.
        folder.require_same(run_facts(config, arguments))
        tokenizer = find_tokenizer(config, folder, corpus, parent)
        monitors = _validation_monitors(config, folder, tokenizer, validation)
        batches = token_batches(config, folder, corpus, tokenizer, arguments)
        total_steps = config.epochs * batches.steps_per_epoch if config.epochs else recipe.steps
        with devices.scope():
            model = _compiled_model(config, tokenizer, arguments, total_steps)
        if parent:
            model.set_weights(parent.model.get_weights())
        say(
            f"Training {model.count_params():,} parameters with {model.vocabulary_size} pieces "
            f"on {devices.description}{', with XLA' if config.use_xla else ''}: "
            f"{total_steps} steps, {batches.steps_per_epoch} an epoch."
        )

        every = recipe.checkpoint_every
        checkpoints = Checkpoints(folder.checkpoints, every, keep=recipe.average_last)
        start = checkpoints.restore(model)
        if start:
            say(f"Resuming from step {start}")
        candidate = Translator(
            portable_copy(model),
            tokenizer,
            num_beams=recipe.num_beams,
            length_penalty=recipe.length_penalty,
        )
        selection = ModelSelection(folder, candidate, every, *monitors, config.patience)
        logs = [TensorBoard(folder.logs)] if config.tensorboard else []
        try:
            selection.begin(model, start)
            if start < total_steps and not selection.is_out_of_patience():
                steps = range(start, total_steps)
                _fit(model, batches, recipe, steps, [*logs, checkpoints, selection])
            selection.finish(model, checkpoints)
        except OSError as error:
            reason = f"Could not write to {folder.path}: {error.strerror or error}."
            raise TrainingError(f"{reason} {CheckpointStore(folder.checkpoints).kept()}") from None
        except OUT_OF_MEMORY:
            advice = "A step does not fit into memory: raise `accumulation_steps`."
            raise TrainingError(f"{advice} {CheckpointStore(folder.checkpoints).kept()}") from None
    return Translator.load(config.output) if is_chief() else candidate


def _compiled_model(
    config: TrainingConfig, tokenizer: Tokenizer, arguments: dict[str, Any], total_steps: int
) -> Transformer:
    keras.utils.set_random_seed(config.seed)
    recipe = recipe_of(config)
    model = Transformer(
        tokenizer.vocabulary_size,
        **arguments,
        **tokenizer.special_ids.as_model_arguments(),
        use_xla=bool(config.use_xla),
        dtype=config.precision,
    )
    model.compile(
        recipe.optimizer(model.hidden_dim, total_steps, config.clip_norm),
        label_smoothing=recipe.label_smoothing,
        accumulation_steps=config.accumulation_steps,
    )
    return model


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TrainingFolder]:
    folder = TrainingFolder(path)
    with folder.claimed() if is_chief() else tempfile.TemporaryDirectory() as scratch:
        if scratch:  # Other workers only read the folder.
            folder.cache = Path(scratch)
        folder.load_record()
        yield folder


def _validation_monitors(
    config: TrainingConfig, folder: TrainingFolder, tokenizer: Tokenizer, pairs: list | None
) -> tuple[Validation | None, AttentionPictures | None]:
    if pairs is None:
        if config.patience:
            raise InputError("`patience` needs validation text.")
        return None, None
    validation = Validation(pairs, folder.logs if config.tensorboard else None)
    short = (text for text, _ in pairs if 0 < len(tokenizer.encode([text])[0]) <= _PICTURED_TOKENS)
    text = next(short, None) if config.tensorboard else None
    return validation, AttentionPictures(text, folder.logs) if text else None


def _fit(
    model: Transformer, batches: TokenBatches, recipe: Recipe, steps: range, callbacks: list
) -> None:
    assert model.objective
    progress = Progress(steps.stop)
    callbacks = [progress, *callbacks]
    if not any(getattr(model, name) for name in DROPOUT_OPTIONS):
        recipe = dataclasses.replace(recipe, consistency_weight=0.0)  # Two passes would be equal.
    switch = min(max(recipe.consistency_start, steps.start), steps.stop)
    edges = sorted({steps.start, steps.stop, switch if recipe.consistency_weight else steps.stop})
    began, tokens = time.perf_counter(), 0.0
    with contextlib.closing(progress):
        for start, stop in itertools.pairwise(edges):
            model.objective.set_consistency_weight(recipe.consistency_weight_at(start))
            for callback in callbacks:
                callback.step = start  # The optimizer's count lags when float16 skips updates.
            data = (
                as_dataset(batches, start, stop)
                if BACKEND == "tensorflow"
                else batches.between(start, stop)
            )
            history = model.fit(
                data, steps_per_epoch=stop - start, callbacks=callbacks, shuffle=False, verbose=0
            )
            tokens += history.history["tokens"][0]
            if model.stop_training:
                break
    seconds = time.perf_counter() - began
    say(
        f"Trained {(progress.step or 0) - steps.start} steps in {seconds:.0f} s: "
        f"{tokens / seconds:,.0f} target tokens a second overall."
    )
