"""Copies of a model: as it is stored and exported, or with a larger vocabulary."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.basics import BACKEND
from keras_transformer.errors import InputError, check_at_least
from keras_transformer.layers.lora import frozen_kernel, is_factor, merged_kernel
from keras_transformer.layers.sublayers import lora_layers, named_sublayers
from keras_transformer.models.lora import base_weights, projections_of

_VALUES_A_CHECKSUM = 2**16  # Of each weight


def portable_copy(model: keras.Model, dtype: str = "float32") -> keras.Model:
    """The same model in that dtype, with LoRA merged in, and without XLA and an optimizer.

    Quantized layers stay so.
    """
    config = model.get_config() | {"use_xla": False, "dtype": dtype}
    for state in config.get("sublayers", {}).values():
        if state["quantized"]:
            state["quantized"] = state["quantized"].rpartition("_from_")[0] + f"_from_{dtype}"
    copy = _blank(model, config)
    copy_weights(model, copy)
    return copy


def portable(model: keras.Model, dtype: str = "float32") -> keras.Model:
    """The model itself if it is already as `portable_copy` would make it, or else that copy."""
    is_ready = is_plain(model, dtype) and not lora_layers(model)
    return model if is_ready else portable_copy(model, dtype)


def is_plain(model: keras.Model, dtype: str) -> bool:
    return model.dtype_policy.name == dtype and not (model.use_xla or model.compiled)


def with_vocabulary(model: keras.Model, body: keras.Model, size: int) -> Any:
    """`resize_vocabulary` of a model, where `body` is the part that has the embeddings."""
    if not hasattr(body, "token_embedding"):
        raise InputError(f"A {type(body).__name__} has no vocabulary.")
    if body.token_embedding.quantization_mode:
        raise InputError("A quantized table cannot grow. Resize the model, and then quantize it.")
    check_at_least(body.vocabulary_size, size=size or 0)
    copy = _blank(model, model.get_config() | {"vocabulary_size": size})
    copy_weights(model, copy, _grown)
    if model.checkpoint_config:
        copy.checkpoint_config = model.checkpoint_config | {"vocab_size": size}
    return copy


def copy_weights(
    model: keras.Model,
    copy: keras.Model,
    resize: Callable[[np.ndarray, tuple[int, ...]], np.ndarray] | None = None,
) -> None:
    """Fills a copy of the model. A weight of another shape is an error, unless `resize` fits it."""
    own = ([w for w in each.weights if not is_factor(w)] for each in (model, copy))
    for weight, twin in zip(*own, strict=True):
        if resize:
            twin.assign(resize(ops.convert_to_numpy(weight), tuple(twin.shape)))
        else:
            _copy(weight, twin)
    twins = dict(named_sublayers(copy))
    # Keras merges the others, which it rounds to the dtype in which they compute.
    ours = {path for path in projections_of(model) if path.endswith("_dense")}
    for path, layer in lora_layers(model).items():
        if layer.quantization_mode or path not in ours:
            merged: dict[str, object] = {}
            layer.save_own_variables(merged)
            twins[path].load_own_variables(keras.tree.map_structure(ops.convert_to_numpy, merged))
        else:
            frozen_kernel(twins[path]).assign(ops.convert_to_numpy(merged_kernel(layer)))


def copy_trained(model: keras.Model, copy: keras.Model) -> None:
    """Brings a copy with the same LoRA, or with none if the model has none, up to date."""
    unchanged = {id(weight) for weight in base_weights(model)}
    for weight, twin in zip(model.weights, copy.weights, strict=True):
        if id(weight) not in unchanged:
            twin.assign(ops.convert_to_numpy(weight))


def checksum_of(weights: Iterable[keras.Variable]) -> str:
    """Tells a model's weights from others, and is the same for a copy of them in bfloat16.

    It leaves LoRA's factors out, and reads evenly spaced values of a large weight.
    """
    digest = hashlib.sha256()
    for weight in (each for each in weights if not is_factor(each)):
        values = ops.convert_to_numpy(weight).ravel()
        digest.update(values[:: len(values) // _VALUES_A_CHECKSUM | 1].astype("bfloat16").tobytes())
    return digest.hexdigest()[:16]


def _copy(weight: keras.Variable, twin: keras.Variable) -> None:
    """TensorFlow lets the two share their memory until one of them is written to."""
    shares = BACKEND == "tensorflow"
    twin.assign(ops.cast(weight, twin.dtype) if shares else ops.convert_to_numpy(weight))


def _blank(model: keras.Model, config: dict[str, Any]) -> Any:
    """The classes of a user's `source_embedder` are at hand, and need not be registered."""
    classes = {type(layer).__name__: type(layer) for _, layer in named_sublayers(model)}
    with keras.saving.custom_object_scope(classes):
        return type(model).from_config(config)


def _grown(old: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Adds rows at the mean of the old ones, with a little noise that tells them apart."""
    if old.shape == shape:
        return old
    axis = int(np.argmax(np.subtract(shape, old.shape)))
    wide, added = old.astype("float32"), list(shape)
    added[axis] -= old.shape[axis]
    noise = 1e-3 * wide.std(axis, keepdims=True) * ops.convert_to_numpy(keras.random.normal(added))
    return np.concatenate([old, (wide.mean(axis, keepdims=True) + noise).astype(old.dtype)], axis)
