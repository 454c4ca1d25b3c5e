"""Which of a model's projections LoRA adapts, and which of its weights then stay as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_transformer.errors import InputError
from keras_transformer.layers.lora import add_lora, remove_lora
from keras_transformer.layers.sublayers import lora_layers, named_sublayers

Projections = dict[str, keras.Layer]  # By path

_PEFT_NAMES = {  # Ours, for the modules that Transformers' families give these names
    "q_proj q q_lin": "query",
    "k_proj k k_lin": "key",
    "v_proj v v_lin": "value",
    "c_attn Wqkv": "query key value",
    "o_proj o out_proj out_lin attn.c_proj attn.Wo attention.output.dense": "attention_output",
    "gate_proj wi_0": "gate",
    "up_proj fc1 c_fc wi wi_1 lin1 intermediate.dense": "intermediate",
    "Wi": "gate intermediate",
    "down_proj fc2 wo lin2 mlp.c_proj mlp.Wo": "output",
    "c_proj Wo output.dense": "attention_output output",
    "dense": "attention_output intermediate output",
}
_OURS = {name: ours.split() for theirs, ours in _PEFT_NAMES.items() for name in theirs.split()}
# These families have one matrix for each group, so that an adapter has one A for it.
_ATTENTION = ("query", "key", "value")
_FUSED: dict[str, list[tuple[str, ...]]] = {
    "gpt2": [_ATTENTION],
    "modernbert": [_ATTENTION, ("gate", "intermediate")],
}
_STOCK_LAYERS = keras.layers.Dense | keras.layers.EinsumDense | keras.layers.Embedding


def projections_of(model: keras.Model) -> Projections:
    kinds = keras.layers.Dense | keras.layers.EinsumDense
    return {path: layer for path, layer in named_sublayers(model) if isinstance(layer, kinds)}


def chosen_projections(
    body: keras.Model, targets: str | Sequence[str] | None, argument: str = "targets"
) -> Projections:
    """The trainable projections that these names mean. A name that means none is refused."""
    found = {path: layer for path, layer in projections_of(body).items() if layer.trainable}
    names = [targets] if isinstance(targets, str) else targets
    if names is None or list(names) == ["all-linear"]:
        return found
    known = ", ".join(dict.fromkeys(layer.name for layer in found.values()))
    if not names:
        raise InputError(f"`{argument}` is empty. The model's projections are: {known}.")
    chosen = set()
    for name in names:
        if not (paths := {path for path, layer in found.items() if _means(name, path, layer)}):
            raise InputError(
                f"`{argument}` has {name!r:.80}, which is no trainable projection of this model. "
                f"It has: {known}. A part of a path narrows them, as in self_attention.query."
            )
        chosen |= paths
    return {path: layer for path, layer in found.items() if path in chosen}


def adapt(
    projections: Projections, rank: int, alpha: float | None, config: Mapping[str, Any] | None
) -> None:
    """Gives each its factors. `config` is that of an imported model's checkpoint."""
    groups = _FUSED.get((config or {}).get("model_type", ""), [])
    firsts: dict[tuple, keras.Layer] = {}
    for path, layer in projections.items():
        group = next((each for each in groups if layer.name in each), path)
        first = firsts.setdefault((path.rpartition(".")[0], group), layer)
        add_lora(layer, rank, alpha, None if first is layer else first)


def use_keras_lora(model: keras.Model) -> None:
    """Puts Keras's own factors in the place of ours, for a checkpoint that has those."""
    for layer in lora_layers(model).values():
        rank, alpha = layer.lora_rank, layer.lora_alpha
        remove_lora(layer)
        layer.enable_lora(rank, alpha)


def base_weights(model: keras.Model) -> list[keras.Variable]:
    """Those that LoRA leaves as they are. Without LoRA there are none.

    A layer of another kind than ours may change its untrained weights, as a batch norm does.
    """
    if not lora_layers(model):
        return []
    others = {
        id(weight)
        for _, layer in named_sublayers(model)
        if layer.quantization_mode == "float8" or not _is_ours(layer)
        for weight in layer.weights
        if not isinstance(layer, keras.Model)
    }
    return [each for each in model.weights if not (each.trainable or id(each) in others)]


def _is_ours(layer: keras.Layer) -> bool:
    module = type(layer).__module__
    return isinstance(layer, _STOCK_LAYERS) or module.startswith("keras_transformer.")


def _means(name: str, path: str, layer: keras.Layer) -> bool:
    """A name is PEFT's, or some parts of the path, whose last may be the layer's name."""
    paths = (f".{path}.", f".{path.rpartition('.')[0]}.{layer.name}.")
    return layer.name in _OURS.get(name, ()) or any(f".{name}." in each for each in paths)
