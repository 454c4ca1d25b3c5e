"""A model's head, as Transformers would store it."""

from typing import Any

import keras
import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.models.classifiers import LabelModel, SequenceClassifier, TokenClassifier
from keras_transformer.models.headed_model import HeadedModel
from keras_transformer.models.masked_language_model import MaskedLanguageModel
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.conversion import collect, head_layers
from keras_transformer.pretrained.family import MASKED, Config, Head
from keras_transformer.pretrained.heads import label_config
from keras_transformer.pretrained.masked_head import BIAS
from keras_transformer.pretrained.table import look_up

_TASKS = {SequenceClassifier: "classify", TokenClassifier: "tag", MaskedLanguageModel: MASKED}


def head_of(model: keras.Model, config: Config) -> Head | None:
    """The family's head for a model's task. A bare model has none there, nor has an embedder."""
    task = next((name for kind, name in _TASKS.items() if isinstance(model, kind)), None)
    if task is None:
        return None
    if task not in (heads := (family := family_of(config)).heads(config)):
        raise InputError(f"Transformers has no {family.class_name} with a head to {task}.")
    return heads[task]


def head_weights(model: HeadedModel, head: Head) -> dict[str, np.ndarray]:
    """Where the tables are not tied, Transformers wants the last bias under both of its names."""
    tensors = collect(head_layers(model), head.weights)
    if not getattr(model, "tie_embeddings", True) and (bias := look_up(head.weights, BIAS)):
        tensors |= {alias: tensors[bias.names[0]].copy() for alias in bias.aliases}
    return tensors


def head_config(model: HeadedModel, head: Head, config: Config) -> dict[str, Any]:
    """The entries of their config that describe the head."""
    entries = {"architectures": [head.class_name]}
    if isinstance(model, LabelModel):
        return entries | label_config(model, config)
    return entries | {"tie_word_embeddings": model.tie_embeddings}
