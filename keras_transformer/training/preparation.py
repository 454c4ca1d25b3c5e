"""From a training config to its text, tokenizer, batches and model arguments."""

import contextlib
import dataclasses
import hashlib
import itertools
from typing import Any

import keras
from tqdm import tqdm

from keras_transformer.backend import BACKEND
from keras_transformer.backend.hardware import has_gpu
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.corpus import Corpus, digest_of
from keras_transformer.data.encoded_pairs import EncodedPairs
from keras_transformer.layers.base import arguments_of
from keras_transformer.models.presets import preset_named
from keras_transformer.models.transformer import Transformer
from keras_transformer.training.config import TrainingConfig
from keras_transformer.training.config_rules import (
    DEFAULT_PRESET,
    DROPOUT_OPTIONS,
    given,
    model_overrides,
    recipe_of,
)
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.progress import say
from keras_transformer.translation.translator import Translator
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import replacing_file
from keras_transformer_runtime.search_options import MAX_INPUT_TOKENS
from keras_transformer_runtime.settings import read_tokenizer
from keras_transformer_runtime.special_ids import SpecialIds
from keras_transformer_runtime.tokenizer import Tokenizer


def with_defaults(config: TrainingConfig, parent: Translator | None) -> TrainingConfig:
    """Fills in the options that depend on the machine or on the model being fine-tuned."""
    defaults: dict[str, Any] = {"use_xla": has_gpu()}
    if parent:
        defaults["preset"] = parent.model.recipe
        defaults |= {name: getattr(parent, name) for name in ("num_beams", "length_penalty")}
    return dataclasses.replace(config, **defaults | given(config, defaults))


def open_corpora(config: TrainingConfig) -> tuple[Corpus, list[tuple[str, str]] | None]:
    """The training corpus, and the validation pairs if there are any."""

    def from_files(source: Any, target: Any, table: Any) -> Corpus | None:
        if table:
            options = {n: getattr(config, n) for n in ("format", "header", "delimiter", "quoted")}
            return Corpus.from_table(table, config.columns, encoding=config.encoding, **options)
        return Corpus.from_files(source, target, encoding=config.encoding) if source else None

    validation = from_files(config.valid_source, config.valid_target, config.valid_table)
    corpus = from_files(config.source, config.target, config.table)
    if corpus is None:
        assert config.tfds and config.languages
        dataset = (config.tfds, config.languages)
        corpus = Corpus.from_tfds(*dataset, data_dir=config.tfds_data_dir)
        if validation is None:
            with contextlib.suppress(InputError):  # Not every dataset has this split.
                validation = Corpus.from_tfds(
                    *dataset, split="validation", data_dir=config.tfds_data_dir
                )
    return corpus, None if validation is None else list(validation)


def model_arguments(config: TrainingConfig, parent: Translator | None) -> dict[str, Any]:
    """All of `Transformer`'s arguments but XLA and those that the tokenizer sets, checked."""
    overrides = model_overrides(config)
    arguments: dict[str, Any]
    if parent is None:
        arguments = {"recipe": config.preset or DEFAULT_PRESET}
        arguments |= preset_named(arguments["recipe"]).model
    else:
        arguments = arguments_of(parent.model) | {"recipe": config.preset}
        for name, value in overrides.items():
            if name not in (*DROPOUT_OPTIONS, "attention_block_size") and value != arguments[name]:
                raise InputError(
                    f"`{name}` is {value}, but the model of `init_from` has {arguments[name]}."
                )
    with keras.StatelessScope(initialize_variables=False):  # Checks without allocating.
        arguments = arguments_of(
            Transformer.from_config({"vocabulary_size": 8} | arguments | overrides)
        )
    set_later = ("vocabulary_size", "use_xla", *SpecialIds().as_model_arguments())
    return {name: value for name, value in arguments.items() if name not in set_later}


def find_tokenizer(
    config: TrainingConfig, folder: TrainingFolder, corpus: Corpus, parent: Translator | None
) -> Tokenizer:
    """The user's, the parent model's, the resumed run's, or one learned from the corpus."""
    if parent:
        tokenizer = parent.tokenizer
    elif config.tokenizer:
        tokenizer = Tokenizer(config.tokenizer)
    elif folder.has_progress():
        tokenizer = read_tokenizer(folder.path)
    else:
        tokenizer = _learned_tokenizer(config, folder, corpus)
    size = tokenizer.vocabulary_size
    folder.require_same({"the vocabulary size": config.vocabulary_size or size})
    if config.vocabulary_size not in (None, size):
        raise InputError(
            f"`vocabulary_size` is {config.vocabulary_size}, but the tokenizer has {size}."
        )
    pieces = repr(tokenizer.pieces(range(size))).encode()
    folder.require_same({"the tokenizer's checksum": hashlib.sha256(pieces).hexdigest()[:12]})
    return tokenizer


def _learned_tokenizer(config: TrainingConfig, folder: TrainingFolder, corpus: Corpus) -> Tokenizer:
    size, exact = recipe_of(config).vocabulary_size, config.vocabulary_size is not None
    path = folder.cache / f"vocabulary-{digest_of(corpus)[:24]}-{size}-{exact}.model"
    with contextlib.suppress(InputError):  # Missing or damaged
        return Tokenizer(path)
    pairs = tqdm(
        corpus, "Reading for the vocabulary", unit=" pairs", disable=None, leave=False, delay=1
    )
    tokenizer = Tokenizer.train(itertools.chain.from_iterable(pairs), size, exact_size=exact)
    with replacing_file(path) as draft:
        tokenizer.save(draft)
    return tokenizer


def token_batches(
    config: TrainingConfig,
    folder: TrainingFolder,
    corpus: Corpus,
    tokenizer: Tokenizer,
    arguments: dict[str, Any],
) -> TokenBatches:
    batch_tokens = recipe_of(config).batch_tokens
    max_length = min(config.max_length, batch_tokens)
    if arguments["positions"] == "learned":
        max_length = min(max_length, arguments["max_length"], MAX_INPUT_TOKENS)
    pairs = EncodedPairs.cached(corpus, tokenizer, max_length, folder.cache, prune=True)
    folder.require_same({"the training data": f"{len(pairs)} pairs, checksum {pairs.digest[:12]}"})
    say(f"Training text: {pairs.describe(max_length)}")
    # Padding decides which batch belongs to a step, so a run keeps it on any later device.
    fixed_shapes = folder.record.setdefault("fixed_shapes", config.use_xla or BACKEND == "jax")
    return TokenBatches(pairs, batch_tokens, config.seed, fixed_shapes)
