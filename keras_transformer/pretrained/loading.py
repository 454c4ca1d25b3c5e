"""From a checkpoint to one of our models."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.models.copies import checksum_of
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.image_encoder import ImageEncoder
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.models.transformer import Transformer
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.conversion import fill, layers_of, read
from keras_transformer.pretrained.family import (
    OUTPUT_TABLE,
    PREPROCESSOR_KEY,
    Config,
    Family,
    Model,
)
from keras_transformer.pretrained.generation_config import GenerationConfig
from keras_transformer.pretrained.repository import printable
from keras_transformer.pretrained.table import Table, look_up

TASK_HEAD = r"((pre_)?classifier|classification_head|qa_outputs|score|multiple_choice_head)\..*"


def load_model(checkpoint: Checkpoint, overrides: Mapping[str, Any], expected: str = "") -> Model:
    """Builds the bare model and fills it in. Each stored tensor must find its place.

    Args:
        checkpoint: Its config is checked before any weight is fetched.
        overrides: Arguments of the model, which win over the config's.
        expected: A pattern of the tensors that the caller sees to.
    """
    with checkpoint.refusing():
        family = family_of(Config(checkpoint.config))
    config = Config(checkpoint.config | _side_configs(checkpoint, family, overrides))
    arguments = model_arguments(checkpoint, config)
    with checkpoint.refusing():
        is_encoder, table = issubclass(family.model, EncoderModel), family.table(config)
    if family.model is EncoderModel:
        arguments["pad_token_id"] = _padding_id(checkpoint, family, arguments)
    left = checkpoint.open_weights(family.prefix, family.renames)
    find_tied_table(checkpoint, table)
    if not is_encoder:
        arguments["recipe"] = "pretrained"
        dtype = keras.dtype_policies.get(overrides.get("dtype")).variable_dtype
        if (ties := is_tied(checkpoint, table, dtype)) is not None:
            arguments["tie_embeddings"] = ties
    model = family.model(**{**arguments, **overrides})
    if family.model is LanguageModel and not model.tie_embeddings:  # An adapter may untie them.
        config["tie_word_embeddings"] = checkpoint.config["tie_word_embeddings"] = False
    model.checkpoint_config = config
    left -= fill(layers_of(model), table, checkpoint) | {"lm_head.weight"}
    _check_left_over(checkpoint, family, {n for n in left if not re.fullmatch(expected, n)})
    if model.compute_dtype == "float16":
        _check_float16(checkpoint, model)
    checkpoint.checksum = checksum_of(model.weights)
    return model


def model_arguments(checkpoint: Checkpoint, config: Config | None = None) -> dict[str, Any]:
    """Ours, for its config. What our layers cannot express is refused."""
    config = config or Config(checkpoint.config)
    with checkpoint.refusing():
        family = family_of(config)
        is_encoder = issubclass(family.model, EncoderModel)
        config.require(quantization_config=None, pruned_heads=None, is_causal=not is_encoder)
        return family.arguments(config)


def _side_configs(checkpoint: Checkpoint, family: Family, overrides: Mapping[str, Any]) -> Config:
    """What the files beside config.json say of the bare model, as further entries of its config."""
    entries = Config()
    if family.has_preprocessor and "pixel_scaling" not in overrides:
        file = f"{PREPROCESSOR_KEY}.json"
        entries[PREPROCESSOR_KEY] = checkpoint.read_json(file) if checkpoint.find(file) else {}
    if family.model is Transformer:
        with checkpoint.refusing():
            entries |= GenerationConfig(checkpoint).for_bare_model()
    return entries


def _padding_id(checkpoint: Checkpoint, family: Family, arguments: dict[str, Any]) -> int | None:
    """The tokenizer's, which is what batches hold. Some configs keep another model's."""
    stated = arguments["pad_token_id"]
    try:
        tokenizer = checkpoint.tokenizer
    except InputError:  # The bare model needs none.
        return stated
    padding = tokenizer.special_ids.pad
    if not tokenizer.config.get("pad_token") or padding >= arguments["vocabulary_size"]:
        return stated
    if family.positions_follow_padding and padding != stated:
        raise checkpoint.refusal(
            f"its positions count from a pad_token_id of {stated}, but its tokenizer's is {padding}"
        )
    return padding


def find_tied_table(checkpoint: Checkpoint, table: Table) -> None:
    """Safetensors keeps a shared tensor under just one of its names, which may be the output's."""
    inputs, outputs = (look_up(table, p) for p in ("token_embedding.embeddings", OUTPUT_TABLE))
    if inputs and outputs:
        ties = checkpoint.config.get("tie_word_embeddings", True)
        checkpoint.tie([*inputs.names, *(outputs.names if ties else ())])


def is_tied(checkpoint: Checkpoint, table: Table, dtype: str) -> bool | None:
    """Whether one table both embeds and gives logits. With None, the family's default holds."""
    inputs, outputs = (look_up(table, p) for p in ("token_embedding.embeddings", OUTPUT_TABLE))
    if inputs and outputs and (columns := read(outputs, checkpoint, dtype)) is not None:
        rows = read(inputs, checkpoint, dtype)
        return rows is not None and np.array_equal(rows, columns.T)
    # If the config promises a second table, it is then reported as missing.
    return None if checkpoint.config.get("tie_word_embeddings", True) else False


def _check_left_over(checkpoint: Checkpoint, family: Family, names: set[str]) -> None:
    left = sorted(name for name in names if not re.fullmatch(family.unused, name))
    if unknown := [name for name in left if not re.fullmatch(TASK_HEAD, name)]:
        raise checkpoint.refusal(
            f"our model has no place for {len(unknown)} of its weights, such as {unknown[0]}"
        )
    if left:
        left += sorted(name for name in names if name.startswith(("pooler.", "head.")))
        listed = printable(", ".join(left), 400)
        warnings.warn(f"The task head of {checkpoint.name} is left out: {listed}.", stacklevel=4)


def _check_float16(checkpoint: Checkpoint, model: Model) -> None:
    """Many models reach values that float16 cannot hold, above all at their special tokens.

    Those have the first ids of a vocabulary, or the last.
    """
    ids = np.arange(-16, 16, dtype="int32")[None, : model.max_length] % model.vocabulary_size
    inputs: Any = dict.fromkeys(model.input_names, ids)
    if isinstance(model, ImageEncoder):
        inputs = np.random.default_rng(0).uniform(-1, 1, (1, *model.image_shape))
    elif speech := getattr(model, "source_embedder", None):
        frames = np.random.default_rng(0).uniform(-1, 1, (1, ids.shape[1], speech.num_mels))
        inputs = {"encoder_inputs": frames, "decoder_token_ids": ids[:, : model.max_decoder_length]}
    outputs = keras.ops.convert_to_numpy(model(inputs))
    if not (np.isfinite(outputs).all() and outputs.any(axis=-1).all()):
        raise checkpoint.refusal(
            f'its values overflow in {model.dtype_policy.name}. Use "bfloat16" or '
            '"mixed_bfloat16", which have the range of float32'
        )
