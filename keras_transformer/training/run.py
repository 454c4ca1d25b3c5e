"""A training run from start to end."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_transformer.backend import BACKEND, has_gpu
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.dataset import as_dataset
from keras_transformer.data.encoded_pairs import EncodedPairs
from keras_transformer.data.tokenizer import Tokenizer
from keras_transformer.errors import InputError, TrainingError
from keras_transformer.files import replacing_file
from keras_transformer.model_folder import portable_copy
from keras_transformer.training.checkpoints import Checkpoints
from keras_transformer.training.config import DROPOUT_OPTIONS, TrainingConfig, flag
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.monitors import AttentionImages, Bleu, TensorBoard
from keras_transformer.training.preparation import find_tokenizer, model_arguments, open_corpora
from keras_transformer.training.progress import Progress, say
from keras_transformer.training.selection import ModelSelection
from keras_transformer.training.strategy import choose_devices, is_chief
from keras_transformer.transformer import Transformer
from keras_transformer.translator import Translator

_PICTURED_TOKENS = 24


def train(config: TrainingConfig) -> Translator:
    """Trains a model into `config.output`, or resumes the run there, and returns the best model.

    Raises:
        InputError: An option or a file cannot be used.
        TrainingError: The loss became NaN, or a file could not be written.
        KeyboardInterrupt: Ctrl-C or SIGTERM came, and a checkpoint was saved.
    """
    config._check()
    devices = choose_devices()  # First: workers must meet before TensorFlow runs anything.
    parent = Translator.load(config.init_from) if config.init_from else None
    arguments = model_arguments(config, parent)
    corpus, validation = open_corpora(config)
    recipe = config._recipe()
    use_xla = has_gpu() if config.use_xla is None else config.use_xla

    with _opened(config.output) as folder:
        folder.require_same(_run_facts(config, arguments))
        tokenizer = find_tokenizer(config, folder, corpus, parent)
        max_length = min(config.max_length, recipe.batch_tokens)
        if arguments["positions"] == "learned":
            max_length = min(max_length, 1024, arguments["max_length"])
        monitors = _validation_monitors(config, folder, tokenizer, validation)
        pairs = EncodedPairs.cached(corpus, tokenizer, max_length, folder.cache)
        folder.require_same(
            {"the training data": f"{len(pairs)} pairs, checksum {pairs.digest[:12]}"}
        )
        batches = TokenBatches(pairs, recipe.batch_tokens, config.seed, use_xla or BACKEND == "jax")
        total_steps = config.epochs * batches.steps_per_epoch if config.epochs else recipe.steps
        say(f"Training text: {pairs.describe(max_length)}")

        keras.utils.set_random_seed(config.seed)
        with devices.scope():
            model = Transformer(
                tokenizer.vocabulary_size, **arguments, use_xla=use_xla, dtype=config.precision
            )
            if parent:
                model.set_weights(parent.model.get_weights())
            model.compile(
                recipe.optimizer(model.hidden_dim, total_steps, config.clip_norm),
                label_smoothing=recipe.label_smoothing,
                consistency_weight=recipe.consistency_weight,
                accumulation_steps=config.accumulation_steps,
            )
        checkpoints = Checkpoints(
            folder.checkpoints, recipe.checkpoint_every, keep=recipe.average_last
        )
        start = checkpoints.restore(model)
        search = {"num_beams": recipe.num_beams, "length_penalty": recipe.length_penalty}
        candidate = Translator(portable_copy(model), tokenizer, **search)
        selection = ModelSelection(
            folder, candidate, recipe.checkpoint_every, *monitors, config.patience
        )
        say(
            f"Training {model.count_params():,} parameters with {model.vocabulary_size} pieces "
            f"on {devices.description}{', with XLA' if use_xla else ''}: "
            f"{total_steps} steps, {batches.steps_per_epoch} an epoch."
        )
        if start:
            say(f"Resuming from step {start}")
        try:
            if is_chief():
                with replacing_file(folder.tokenizer) as draft:
                    tokenizer.save(draft)
                folder.save_record()
                if start and start % recipe.checkpoint_every == 0:
                    selection.consider(start, model.get_weights())  # In case a kill came between.
            selection.step = start
            if start < total_steps and not selection.is_out_of_patience():
                logs = [TensorBoard(folder.logs)] if config.tensorboard else []
                _fit(model, batches, start, total_steps, [*logs, checkpoints, selection])
            if selection.is_out_of_patience():
                say(f"Stopping early: no better validation in the last {config.patience}.")
            if not is_chief():
                candidate.model.set_weights(model.get_weights())
                return candidate
            selection.consider(selection.step, model.get_weights())
            selection.finish(checkpoints)
        except OSError as error:
            raise TrainingError(
                f"Could not write to {folder.path}: {error.strerror or error}. "
                + checkpoints._store.kept()
            ) from None
        finally:
            checkpoints._release_signals()
    return Translator.load(config.output)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TrainingFolder]:
    folder = TrainingFolder(path)
    with folder.claimed() if is_chief() else tempfile.TemporaryDirectory() as scratch:
        if scratch:  # Other workers only read the folder.
            folder.cache = Path(scratch)
        folder.load_record()
        yield folder


def _run_facts(config: TrainingConfig, arguments: dict[str, Any]) -> dict[str, Any]:
    """What fixes the variables that a checkpoint holds, and which batch belongs to a step."""
    facts = {
        f"{flag(name)} above 0" if name in DROPOUT_OPTIONS else flag(name): (
            value > 0 if name in DROPOUT_OPTIONS else value
        )
        for name, value in arguments.items()
        if name != "attention_block_size"
    }
    return facts | {
        "--seed": config.seed,
        "--batch-tokens": config._recipe().batch_tokens,
        "--precision mixed_float16": config.precision == "mixed_float16",
    }


def _validation_monitors(
    config: TrainingConfig, folder: TrainingFolder, tokenizer: Tokenizer, pairs: list | None
) -> tuple[Bleu | None, AttentionImages | None]:
    if pairs is None:
        if config.patience:
            raise InputError("--patience needs validation text.")
        return None, None
    bleu = Bleu(pairs, tokenizer, log_dir=folder.logs if config.tensorboard else None)
    short = (text for text, _ in pairs if 0 < len(tokenizer.encode([text])[0]) <= _PICTURED_TOKENS)
    text = next(short, None) if config.tensorboard else None
    return bleu, AttentionImages(text, tokenizer, folder.logs) if text else None


def _fit(model: Transformer, batches: TokenBatches, start: int, stop: int, callbacks: list) -> None:
    progress = Progress(stop)
    callbacks = [progress, *callbacks]
    for callback in callbacks:
        callback.step = start  # The optimizer's count lags when float16 overflows skip updates.
    data = (
        as_dataset(batches, start, stop)
        if BACKEND == "tensorflow"
        else batches.between(start, stop)
    )
    began = time.perf_counter()
    with contextlib.closing(progress):
        history = model.fit(
            data, steps_per_epoch=stop - start, callbacks=callbacks, shuffle=False, verbose=0
        )
    seconds = time.perf_counter() - began
    say(
        f"Trained {(progress.step or 0) - start} steps in {seconds:.0f} s: "
        f"{history.history['tokens'][0] / seconds:,.0f} target tokens a second overall."
    )
