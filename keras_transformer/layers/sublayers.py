"""Layers inside layers: building them, naming them, and storing what was done to them."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_transformer.backend import Shape


class HasSublayers(keras.layers.Layer):
    """Knows the attributes that hold its sublayers, which Keras offers no public way to find."""

    sublayer_names = ""  # Attributes, in the order of their weights. Keras would track a list.

    def _add(self, attribute: str, layers: Any, *shapes: Shape) -> None:
        """Builds a layer or a list of them, or neither if None, and sets the attribute."""
        for layer in _as_list(layers):
            layer.build(*shapes)
            layer.trainable = self.trainable
        setattr(self, attribute, layers)
        self.sublayer_names += f" {attribute}"


def sublayer_changes(layer: keras.Layer) -> dict[str, Any]:
    """For a config: Keras stores a layer's arguments, but not what was done to those inside it."""
    changed = {
        path: {"trainable": each.trainable, "quantized": _quantized_policy(each)}
        for path, each in named_sublayers(layer)
        if each.trainable != layer.trainable or each.quantization_mode
    }
    return {"sublayers": changed} if changed else {}


def apply_sublayer_changes(layer: keras.Layer, changed: dict[str, Any] | None) -> None:
    for path, each in named_sublayers(layer) if changed else ():
        state = (changed or {}).get(path, {})
        if state.get("quantized"):
            each.dtype_policy = state["quantized"]
        each.trainable = state.get("trainable", layer.trainable)


def named_sublayers(layer: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Every layer inside, parents first, with paths like "encoder_layers.0.self_attention"."""
    for attribute in getattr(layer, "sublayer_names", "").split():
        value = getattr(layer, attribute)
        for index, child in enumerate(_as_list(value)):
            path = f"{prefix}{attribute}" + (f".{index}" if isinstance(value, list) else "")
            yield path, child
            yield from named_sublayers(child, f"{path}.")


def lora_layers(layer: keras.Layer) -> dict[str, keras.Layer]:
    inside = named_sublayers(layer)
    return {path: each for path, each in inside if getattr(each, "lora_enabled", False)}


def _quantized_policy(layer: keras.Layer) -> str | None:
    return layer.dtype_policy.name if layer.quantization_mode else None


def _as_list(layers: Any) -> list[keras.Layer]:
    return layers if isinstance(layers, list) else [] if layers is None else [layers]
