"""From a training config to its text, tokenizer, batches and model arguments."""

import contextlib
import dataclasses
import hashlib
import itertools
from typing import Any

import keras
from tqdm import tqdm

from keras_transformer.backend import BACKEND
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.corpus import Corpus
from keras_transformer.data.encoded_pairs import EncodedPairs
from keras_transformer.data.tokenizer import Tokenizer
from keras_transformer.errors import InputError
from keras_transformer.files import replacing_file
from keras_transformer.hardware import has_gpu
from keras_transformer.layers.base import arguments_of
from keras_transformer.model_folder import SEARCH_DEFAULTS
from keras_transformer.training.config import DEFAULT_PRESET, DROPOUT_OPTIONS, TrainingConfig, flag
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.progress import say
from keras_transformer.transformer import Transformer
from keras_transformer.translator import MAX_INPUT_TOKENS, Translator


def with_defaults(config: TrainingConfig, parent: Translator | None) -> TrainingConfig:
    """Fills in the options that depend on the machine or on the model being fine-tuned."""
    defaults: dict[str, Any] = {"use_xla": has_gpu()}
    if parent:
        defaults["preset"] = parent.model.recipe
        defaults |= {name: getattr(parent, name) for name in SEARCH_DEFAULTS}
    return dataclasses.replace(config, **defaults | config._given(defaults))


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
    """All of `Transformer`'s arguments but the vocabulary size and XLA, checked."""
    overrides = config._model_overrides()
    if config.activation is not None:
        try:
            keras.activations.get(config.activation)
        except ValueError:
            raise InputError(f"--activation {config.activation} is no Keras activation.") from None
    if parent is None:
        with keras.StatelessScope(initialize_variables=False):  # Checks without allocating.
            model = Transformer.from_preset(config.preset or DEFAULT_PRESET, 8, **overrides)
        arguments = arguments_of(model, Transformer)
    else:
        arguments = arguments_of(parent.model, Transformer)
        for name, value in overrides.items():
            if name not in DROPOUT_OPTIONS and value != arguments[name]:
                raise InputError(
                    f"{flag(name)} is {value}, but the model of --init-from has {arguments[name]}."
                )
    del arguments["vocabulary_size"], arguments["use_xla"]
    return arguments | overrides


def find_tokenizer(
    config: TrainingConfig, folder: TrainingFolder, corpus: Corpus, parent: Translator | None
) -> Tokenizer:
    """The user's, the parent model's, the resumed run's, or one learned from the corpus."""
    if parent:
        tokenizer = parent.tokenizer
    elif config.tokenizer:
        tokenizer = Tokenizer(config.tokenizer)
    elif folder.has_progress():
        tokenizer = Tokenizer(folder.tokenizer)
    else:
        tokenizer = _learned_tokenizer(config, folder, corpus)
    size = tokenizer.vocabulary_size
    folder.require_same({"the vocabulary size": config.vocabulary_size or size})
    if config.vocabulary_size not in (None, size):
        raise InputError(
            f"--vocabulary-size is {config.vocabulary_size}, but the tokenizer has {size}."
        )
    pieces = repr(tokenizer.pieces(range(size))).encode()
    folder.require_same({"the tokenizer's checksum": hashlib.sha256(pieces).hexdigest()[:12]})
    return tokenizer


def _learned_tokenizer(config: TrainingConfig, folder: TrainingFolder, corpus: Corpus) -> Tokenizer:
    size, exact = config._recipe().vocabulary_size, config.vocabulary_size is not None
    path = folder.cache / f"vocabulary-{corpus._digest()[:24]}-{size}-{exact}.model"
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
    batch_tokens = config._recipe().batch_tokens
    max_length = min(config.max_length, batch_tokens)
    if arguments["positions"] == "learned":
        max_length = min(max_length, arguments["max_length"], MAX_INPUT_TOKENS)
    pairs = EncodedPairs.cached(corpus, tokenizer, max_length, folder.cache, prune=True)
    folder.require_same({"the training data": f"{len(pairs)} pairs, checksum {pairs.digest[:12]}"})
    say(f"Training text: {pairs.describe(max_length)}")
    # Padding decides which batch belongs to a step, so a run keeps it on any later device.
    fixed_shapes = folder.record.setdefault("fixed_shapes", config.use_xla or BACKEND == "jax")
    return TokenBatches(pairs, batch_tokens, config.seed, fixed_shapes)
