"""The head with which an encoder was pre-trained, for a `MaskedLanguageModel`."""

import re
from collections.abc import Mapping
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.masked_language_model import MaskedLanguageModel
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.conversion import fill, head_layers
from keras_transformer.pretrained.family import MASKED, Config, Head
from keras_transformer.pretrained.loading import TASK_HEAD, find_tied_table, is_tied, load_model
from keras_transformer.pretrained.table import look_up

BIAS = "output_bias.bias"


def load_masked(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> MaskedLanguageModel:
    if not has_masked_head(checkpoint):
        raise InputError(
            f"{checkpoint.name} has no trained head for masked tokens. Give it to `train` as "
            "`init_from` with `task=masked`, which then starts a new head. In Python, "
            "MaskedLanguageModel(from_pretrained(name)) has a new one too."
        )
    encoder = load_model(checkpoint, overrides)
    assert isinstance(encoder, EncoderModel)
    return with_masked_head(encoder, checkpoint)


def has_masked_head(checkpoint: Checkpoint) -> bool:
    """By its tensors, since an embedder's config may still name the class that it began as.

    A family that has no such head is refused.
    """
    hidden = look_up(_head_of(checkpoint).weights, "hidden_dense.kernel")
    family = family_of(Config(checkpoint.config))
    names = checkpoint.open_weights(family.prefix, family.renames)
    # ModernBERT's heads for other tasks have a hidden layer of the same name.
    has_other_head = any(re.fullmatch(TASK_HEAD, name) for name in names)
    return bool(hidden and checkpoint.has(str(hidden.name))) and not has_other_head


def with_masked_head(encoder: EncoderModel, checkpoint: Checkpoint) -> MaskedLanguageModel:
    """The encoder under the head of a checkpoint for which `has_masked_head` is true."""
    config, head = Config(checkpoint.config), _head_of(checkpoint)
    table = family_of(config).table(config)
    find_tied_table(checkpoint, table)
    differs = is_tied(checkpoint, table, "float32") is False
    ties = bool(config.get("tie_word_embeddings", True)) and not differs
    model = MaskedLanguageModel(encoder, **head.arguments, tie_embeddings=ties)
    # Where both names of the bias are stored, Transformers computes with the later one.
    weights, bias = dict(head.weights), look_up(head.weights, BIAS)
    for name in filter(checkpoint.has, bias.aliases if bias else ()):
        weights[BIAS] = name
    fill(head_layers(model), weights, checkpoint)
    return model


def new_masked_head(encoder: EncoderModel) -> MaskedLanguageModel:
    """An untrained one. On an imported encoder it is that family's, so that it can go back."""
    config = Config(encoder.checkpoint_config or {})
    head = family_of(config).heads(config).get(MASKED) if config else None
    return MaskedLanguageModel(encoder, **(head.arguments if head else {}))


def _head_of(checkpoint: Checkpoint) -> Head:
    config = Config(checkpoint.config)
    with checkpoint.refusing():
        if not (head := family_of(config).heads(config).get(MASKED)):
            raise InputError(
                f"a model of the family {config['model_type']} guesses no masked tokens"
            )
    return head
