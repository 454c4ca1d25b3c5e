"""Following a table of weights: from a checkpoint into our layers, and back."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_transformer.backend.hardware import assign
from keras_transformer.errors import InputError
from keras_transformer.layers.lora import is_factor, merged_kernel
from keras_transformer.layers.sublayers import named_sublayers
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.headed_model import HeadedModel
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.family import OUTPUT_TABLE, Config, Model
from keras_transformer.pretrained.table import Scale, Stored, Table, look_up

Layers = Mapping[str, keras.Layer]  # Built layers with no others inside them, by path


def layers_of(model: keras.Model) -> Layers:
    return {path: each for path, each in named_sublayers(model) if not any(named_sublayers(each))}


def head_layers(model: HeadedModel) -> Layers:
    return {
        path: each for path, each in layers_of(model).items() if not path.startswith("encoder.")
    }


def fill(layers: Layers, table: Table, checkpoint: Checkpoint) -> set[str]:
    """Assigns every weight, one at a time. Returns the short names that this accounts for."""
    used: set[str] = set()
    for path, _, weight in weights_in(layers):
        stored, shape = look_up(table, path), plain_shape(path, tuple(weight.shape))
        if stored is None:
            raise checkpoint.refusal(f"it has no weight for our {path}")
        if (array := read(stored, checkpoint, weight.dtype)) is None:
            if stored.default is None:
                raise checkpoint.refusal(f"it has no {stored.name}")
            array = stored.default(shape)
        if array.shape != shape:
            raise checkpoint.refusal(
                f"its {stored.name} does not fit the shape {shape} that its config and the "
                "overrides give"
            )
        assign(weight, array.reshape(weight.shape))
        used.update(map(checkpoint.short_name, stored.names))
    return used


def read(stored: Stored, checkpoint: Checkpoint, dtype: str = "float32") -> np.ndarray | None:
    """Their tensor after its rules, if they have it under any of its names."""
    if not (names := [name for name in stored.names if checkpoint.has(name)]):
        return None
    if any(isinstance(rule, Scale) for rule in stored.rules):
        dtype = "float32"  # Or it would be rounded twice.
    array = checkpoint.read(names[0], dtype)
    for alias in names[1:]:
        if not np.array_equal(array, checkpoint.read(alias, dtype)):
            raise checkpoint.refusal(f"its {names[0]} and {alias} differ, and we have one for both")
    for rule in stored.rules:
        array = rule.to_ours(array)
    return array


def transformers_weights(model: Model, config: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An imported model's present weights, as Transformers would store them, with LoRA merged.

    Args:
        model: What `load_model` gave, which may have been trained since.
        config: The `config` of its checkpoint.
    """
    config = Config(config)
    table, layers = family_of(config).table(config), layers_of(model)
    if sum(len(layer.weights) for layer in layers.values()) < len(model.weights):
        raise InputError("Transformers has no place for the weights of this way to attend.")
    tensors = collect(layers, table)
    output = look_up(table, OUTPUT_TABLE)
    is_tied = isinstance(model, EncoderModel) or config.get("tie_word_embeddings", True)
    if output and output.name and not is_tied:
        # Their two tables were equal, so ours may be one.
        tensors.setdefault(output.name, _float32(model.token_embedding.embeddings))
    return tensors


def collect(layers: Layers, table: Table) -> dict[str, np.ndarray]:
    """The inverse of `fill`: float32 arrays, by their names."""
    tensors: dict[str, np.ndarray] = {}
    for path, layer, weight in weights_in(layers):
        if layer.quantization_mode:
            raise InputError("A quantized model cannot go back to Transformers. Use its original.")
        array = _float32(merged_kernel(layer) if weight.name == "kernel" else weight)
        array, stored = array.reshape(plain_shape(path, array.shape)), look_up(table, path)
        if stored and stored.name:
            for rule in reversed(stored.rules):
                array = rule.to_theirs(array)
            # The parts of a split tensor add up, since each has zeros where the others lie.
            tensors[stored.name] = np.ascontiguousarray(array + tensors.get(stored.name, 0))
        elif stored and stored.is_idle:
            continue
        elif not (stored and stored.default and np.array_equal(array, stored.default(array.shape))):
            raise InputError(f"Transformers' model has no place for the values of our {path}.")
    return tensors


def weights_in(layers: Layers) -> Iterator[tuple[str, keras.Layer, keras.Variable]]:
    for path, layer in layers.items():
        for weight in layer.weights:
            if not is_factor(weight):
                yield f"{path}.{weight.name}", layer, weight


def plain_shape(path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Our attention gives the heads an axis of their own, and theirs does not."""
    if path.endswith(".bias"):
        return (math.prod(shape),)
    if not path.endswith("_dense.kernel"):
        return shape
    inputs = shape[:-1] if path.endswith("output_dense.kernel") else shape[:1]
    return math.prod(inputs), math.prod(shape[len(inputs) :])


def _float32(tensor: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32"))
