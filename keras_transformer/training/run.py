"""A training run from start to end, for any task. `plan.py` decides, and this does the work."""

import contextlib
import dataclasses
import gc
import hashlib
import itertools
import math
import time
import warnings
from typing import Any

import keras
from tqdm import tqdm

from keras_transformer.backend.basics import BACKEND
from keras_transformer.backend.hardware import (
    gains_by_bfloat16,
    has_gpu,
    is_out_of_memory,
    prefers_xla,
)
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.corpus import digest_of
from keras_transformer.data.dataset import as_dataset
from keras_transformer.data.encoded_corpus import EncodedCorpus, Mixture
from keras_transformer.data.preprocessor import Preprocessor
from keras_transformer.errors import InputError, TrainingError
from keras_transformer.formats import CACHE_VERSION, batches_by_buckets, forget_unused_preset
from keras_transformer.layers.base import arguments_of
from keras_transformer.models.copies import portable_copy
from keras_transformer.models.presets import Recipe, preset_named
from keras_transformer.models.sharding import model_parallel
from keras_transformer.optimization.token_objective import TokenObjective
from keras_transformer.options.training import TrainingConfig, check_config
from keras_transformer.tasks.model_folder import exact_dtype, has_sound_model
from keras_transformer.tasks.task import Task, load, open_parent
from keras_transformer.tasks.trainer import Plan, Trainer, body_of
from keras_transformer.tokenizers.stored import read_tokenizer, write_tokenizer
from keras_transformer.tokenizers.tokenizer import Tokenizer
from keras_transformer.tokenizers.vocabulary import Vocabulary
from keras_transformer.training.callbacks import Progress, TensorBoard, say
from keras_transformer.training.checkpoints import Checkpoints, CheckpointStore
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.interrupts import interrupts_delivered
from keras_transformer.training.lora import add_lora, check_base_is_there, record_lora
from keras_transformer.training.plan import (
    DROPOUT_OPTIONS,
    Machine,
    plan_for,
    recorded_arguments,
    trainer_for,
    with_length,
)
from keras_transformer.training.selection import ModelSelection
from keras_transformer.training.strategy import choose_devices, is_chief
from keras_transformer.waiting import waiting


def train(config: TrainingConfig) -> Any:
    """Trains a model into `config.output`, or resumes the run there, and returns the best model.

    That is the class of the run's task, such as a `Translator`, an `Embedder` or a `Generator`.

    Raises:
        InputError: An option or a file cannot be used.
        TrainingError: The loss became NaN, memory ran out, or a file could not be written.
        KeyboardInterrupt: Ctrl-C or SIGTERM came, and a checkpoint was saved.
    """
    check_config(config)
    shards = config.model_parallel  # The parent and the best model are split too.
    with contextlib.nullcontext() if shards is None else model_parallel(shards).scope():
        last = _train(config)
        gc.collect()  # The run's models go before the best one is loaded.
        return last or load(config.output)


def _train(config: TrainingConfig) -> Task[Any] | None:
    """A worker that is not the chief gets its last model, since it may not see the folder."""
    devices = choose_devices()  # First: workers must meet before TensorFlow runs anything.
    with interrupts_delivered(), TrainingFolder(config.output).opened() as folder:
        trainer = _trainer(config, folder)
        with folder.reading_text():
            plan = _plan(trainer, folder)
            tokenizer = _tokenizer(trainer, plan, folder)
            preprocessor = trainer.preprocessor(tokenizer, plan.max_length)
            texts = plan.text.validation
            validator = None if texts is None else trainer.validator(plan, texts, preprocessor)
            batches = _batches(trainer, plan, preprocessor, folder)
        plan = with_length(plan, config, batches.steps_per_epoch)

        with devices.scope():
            model = _new_model(trainer, plan, tokenizer)
        candidate = _candidate(trainer, plan, model, preprocessor)
        add_lora(candidate.model, trainer, folder)  # So that checkpoints fit it
        with devices.scope():
            add_lora(model, trainer, folder)
            trainer.compile(plan, model)
        _announce(plan, model, tokenizer, devices.description, batches.steps_per_epoch)
        selection = ModelSelection(folder, candidate, plan, config, validator, trainer.sampler())
        del trainer  # Which frees the parent's weights
        with devices.while_fitting():
            _run_steps(config, plan.recipe, folder, model, tokenizer, batches, selection)
    return None if is_chief() else candidate


def _trainer(config: TrainingConfig, folder: TrainingFolder) -> Trainer:
    name = str(config.init_from or "")
    check_base_is_there(config, folder)
    with waiting(f"Loading the model in {name}"):
        parent = open_parent(name, config.task, exact_dtype()) if name else None
    trainer_type = trainer_for(config, parent)
    folder.require_same({"`task`": trainer_type.task_type.name})
    record_lora(config, parent, folder)
    is_same_name = folder.record.setdefault("init_from", name) == name
    if parent and folder.has_progress():
        if is_same_name:
            parent = _original_parent(name, parent, trainer_type, folder)
        forget_unused_preset(folder.record)
    return trainer_type(config, parent, folder.record, is_new=not folder.has_progress())


def _original_parent(
    name: str, parent: Task[Any], trainer_type: type[Trainer], folder: TrainingFolder
) -> Task[Any]:
    """If `parent` was replaced since the run began, one like the first from the run's own files.

    Its weights do not matter, since a checkpoint will bring them.
    """
    tokenizer, theirs = read_tokenizer(folder.path), arguments_of(body_of(parent.model))
    facts = folder.record["identity"]
    arguments = recorded_arguments(facts, trainer_type.body_type)
    has_same_shape = all(theirs.get(each, value) == value for each, value in arguments.items())
    # A run may have added a chat template.
    if has_same_shape and tokenizer.files.items() >= parent.tokenizer.files.items():
        return parent
    warnings.warn(
        f"{name} is not the model that this run began from. The run goes on from its own "
        "checkpoint; to fine-tune that model, choose another `output`.",
        stacklevel=5,
    )
    if has_sound_model(folder.path):
        return load(folder.path, dtype=exact_dtype())
    preset = facts["`preset`"]
    arguments = preset_named(preset).model | arguments | {"recipe": preset}
    return trainer_type.rebuild_parent(tokenizer, arguments, folder.path)


@waiting("Reading the text")
def _plan(trainer: Trainer, folder: TrainingFolder) -> Plan:
    """A resumed run's must match its record."""
    must_measure = trainer.config.precision == "auto" and trainer.is_new
    machine = Machine(has_gpu() and prefers_xla(), must_measure and gains_by_bfloat16())
    plan = plan_for(trainer, machine)
    folder.require_same(plan.facts)
    folder.record["precision"] = plan.precision
    for line in plan.notes:
        say(line)
    return plan


def _tokenizer(trainer: Trainer, plan: Plan, folder: TrainingFolder) -> Vocabulary:
    """The parent model's, the user's, the resumed run's, or one learned from the corpus."""
    config = trainer.config
    if trainer.parent:
        tokenizer = trainer.parent.tokenizer
    elif config.tokenizer:
        tokenizer = Tokenizer(config.tokenizer)
    elif trainer.is_new:
        tokenizer = _learned_tokenizer(trainer, plan, folder)
    else:
        tokenizer = read_tokenizer(folder.path)
    if missing := set(config.reserved_tokens) - set(tokenizer.reserved_tokens):
        raise InputError(f"The run began without the `reserved_tokens` {sorted(missing)}.")
    size = tokenizer.vocabulary_size
    folder.require_same({"the vocabulary size": config.vocabulary_size or size})
    if config.vocabulary_size not in (None, size):
        raise InputError(
            f"`vocabulary_size` is {config.vocabulary_size}, but the tokenizer has {size}."
        )
    folder.require_same({"the tokenizer's checksum": tokenizer.fingerprint[:12]})
    return tokenizer


@waiting("Learning the vocabulary")
def _learned_tokenizer(trainer: Trainer, plan: Plan, folder: TrainingFolder) -> Vocabulary:
    size, is_exact = plan.recipe.vocabulary_size, trainer.config.vocabulary_size is not None
    inputs = [CACHE_VERSION, trainer.task_type.name, size, is_exact]
    inputs += [trainer.config.reserved_tokens, *map(digest_of, plan.text.corpora)]
    path = folder.cache / f"vocabulary-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}"
    with contextlib.suppress(InputError):  # Missing or damaged
        return read_tokenizer(path)
    examples = itertools.chain(*plan.text.corpora)
    bar = tqdm(
        examples, "Reading for the vocabulary", unit=" lines", disable=None, leave=False, delay=1
    )
    tokenizer = trainer.learn_tokenizer(bar, size, is_exact)
    write_tokenizer(path, tokenizer)
    return tokenizer


@waiting("Tokenising the text")
def _batches(
    trainer: Trainer, plan: Plan, preprocessor: Preprocessor, folder: TrainingFolder
) -> TokenBatches:
    """Encodes the corpora, which must be a resumed run's own, and lets the trainer study them."""
    config, begun_under = trainer.config, folder.record["cache_version"]
    parts = [
        EncodedCorpus.cached(corpus, preprocessor, folder.cache, begun_under)
        for corpus in plan.text.corpora
    ]
    for part in parts:
        say(f"Training text: {part.describe()}")
    rows = Mixture(parts, config.weights or [1.0] * len(parts)) if len(parts) > 1 else parts[0]
    folder.require_same(
        {"the training data": f"{len(rows)} {preprocessor.unit}s, checksum {rows.digest[:12]}"}
    )
    folder.prune_cache([part.folder for part in parts])  # Not sooner: a refusal loses nothing.
    for line in trainer.study(parts):
        say(line)
    return TokenBatches(
        rows,
        plan.recipe.batch_tokens,
        config.seed,
        fixed_shapes=plan.use_xla or BACKEND == "jax",
        by_buckets=batches_by_buckets(folder.record),
        parts=config.accumulation_steps,
        balances_classes=bool(config.class_weight),
    )


@waiting("Making the model")
def _new_model(trainer: Trainer, plan: Plan, tokenizer: Vocabulary) -> keras.Model:
    keras.utils.set_random_seed(trainer.config.seed)
    arguments = {**plan.model_arguments, "use_xla": plan.use_xla, "dtype": plan.precision}
    try:
        return trainer.model(tokenizer, arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            "The model does not fit into memory. Lower `hidden_dim` or `num_layers`."
        ) from None


def _candidate(
    trainer: Trainer, plan: Plan, model: keras.Model, preprocessor: Preprocessor
) -> Task[Any]:
    """The task round a spare model outside any strategy, which receives the weights to judge."""
    spare = portable_copy(model, model.variable_dtype)
    task, parent = trainer.task(plan, spare, preprocessor), trainer.parent
    if BACKEND == "tensorflow" and not plan.use_xla:
        task.model.jit_compile = False
    if parent:
        task.origin, task.checkpoint_config = parent.origin, parent.checkpoint_config
    return task


def _announce(
    plan: Plan, model: keras.Model, tokenizer: Vocabulary, devices: str, steps_per_epoch: int
) -> None:
    recipe = plan.recipe
    if recipe.steps < recipe.warmup_steps:
        warnings.warn(
            f"The run ends at step {recipe.steps}, inside its warm-up of {recipe.warmup_steps} "
            "steps, so the rate never peaks. Lower `warmup_steps`.",
            stacklevel=4,
        )
    trained = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    say(
        f"Training {trained:,} parameters with {tokenizer.vocabulary_size} pieces "
        f"on {devices}{', with XLA' if plan.use_xla else ''}"
        f"{'' if plan.precision == 'float32' else f', in {plan.precision}'}: "
        f"{recipe.steps} steps, {steps_per_epoch} an epoch."
    )


def _run_steps(
    config: TrainingConfig,
    recipe: Recipe,
    folder: TrainingFolder,
    model: keras.Model,
    tokenizer: Vocabulary,
    batches: TokenBatches,
    selection: ModelSelection,
) -> None:
    total_steps, store = recipe.steps, CheckpointStore(folder.checkpoints)
    checkpoints = Checkpoints(folder.checkpoints, recipe.checkpoint_every, keep=recipe.average_last)
    with waiting("Reading the last checkpoint"):
        start = checkpoints.restore(model)
    if start:
        say(f"Resuming from step {start}")
    logs = [TensorBoard(folder.logs, tokenizer=tokenizer)] if config.tensorboard else []
    try:
        selection.begin(model, start, is_trained=config.init_from is not None)
        if start < total_steps and not selection.is_out_of_patience():
            _fit(model, batches, recipe, range(start, total_steps), [*logs, checkpoints, selection])
        selection.finish(model, checkpoints)
    except OSError as error:
        reason = f"Could not write to {folder.path}: {error.strerror or error}."
        raise TrainingError(f"{reason} {store.kept()}") from None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = "A step does not fit into memory: raise `accumulation_steps`."
        raise TrainingError(f"{advice} {store.kept()}") from None
    finally:
        checkpoints.on_train_error()  # Not every model's `fit` gives the signals back.


def _fit(
    model: keras.Model, batches: TokenBatches, recipe: Recipe, steps: range, callbacks: list
) -> None:
    objective = model.objective if isinstance(model.objective, TokenObjective) else None
    progress = Progress(steps.stop)
    callbacks = [progress, *callbacks]
    if not objective or not any(getattr(body_of(model), name) for name in DROPOUT_OPTIONS):
        recipe = dataclasses.replace(recipe, consistency_weight=0.0)  # Two passes would be equal.
    switch = min(max(recipe.consistency_start, steps.start), steps.stop)
    edges = sorted({steps.start, steps.stop, switch if recipe.consistency_weight else steps.stop})
    began, tokens = time.perf_counter(), 0.0
    with contextlib.closing(progress):
        for start, stop in itertools.pairwise(edges):
            if objective:
                objective.set_consistency_weight(recipe.consistency_weight_at(start))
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
            tokens += history.history.get("tokens", [0])[0]
            if model.stop_training:
                break
    seconds = time.perf_counter() - began
    speed = f": {tokens / seconds:,.0f} target tokens a second overall" if tokens else ""
    say(f"Trained {(progress.step or 0) - steps.start} steps in {seconds:.0f} s{speed}.")
