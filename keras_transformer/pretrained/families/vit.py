"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import re
from typing import Any

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.models.image_encoder import ImageEncoder, PixelScaling
from keras_transformer.pretrained.family import PREPROCESSOR_KEY, Config, Family, Head
from keras_transformer.pretrained.table import (
    ChannelsFirst,
    Squeeze,
    Stored,
    Table,
    attention,
    inside,
    linear,
    with_biases,
)

# Transformers 5 has these names in memory, and so an adapter has them too.
_RENAMES = [
    (r"^layers\.", "encoder.layer."),
    ("q_proj", "attention.query"),
    ("k_proj", "attention.key"),
    ("v_proj", "attention.value"),
    ("o_proj", "output.dense"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
]
_ADAPTER_RENAMES = [
    (r"encoder\.layer\.", "layers."),
    (r"attention\.attention\.([qkv])\w+", r"attention.\1_proj"),
    (r"attention\.output\.dense", "attention.o_proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
]
# Those of Transformers' image processor
_DEFAULTS: dict[str, Any] = {
    "size": 224,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DEFAULTS |= dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"), True)


def arguments(config: Config) -> dict[str, Any]:
    image, patch = (
        [size, size] if isinstance(size, int) else size
        for size in (config.get("image_size", 224), config.get("patch_size", 16))
    )
    config.require(head_dim=config["hidden_size"] // config["num_attention_heads"])
    return {
        "image_shape": [*image, config.get("num_channels", 3)],
        "patch_size": patch,
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "hidden_dim": config["hidden_size"],
        "intermediate_dim": config["intermediate_size"],
        "activation": config.activation(config.get("hidden_act", "gelu")),
        "dropout": config.get("hidden_dropout_prob", 0.0),
        "attention_dropout": config.get("attention_probs_dropout_prob", 0.0),
        "layer_norm_epsilon": config.get("layer_norm_eps", 1e-12),
        "pixel_scaling": _pixel_scaling(config, image),
    }


def _pixel_scaling(config: Config, image: list[int]) -> PixelScaling:
    """What Transformers' image processor does to an image that has the model's size."""
    if not (stated := config.get(PREPROCESSOR_KEY)):
        return None if stated is None else "unknown"
    kind = stated.get("feature_extractor_type") or "ViTImageProcessor"
    stated = _DEFAULTS | {"image_processor_type": kind} | stated
    size = stated["size"] or _DEFAULTS["size"]
    sides: Any = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
    others = [key for key in stated.keys() - _DEFAULTS if key.startswith("do_") and stated[key]]
    if stated["do_resize"] and np.broadcast_to(sides, 2).tolist() != image:
        others.append("size")
    if not re.match("ViT(Image|Feature)", stated["image_processor_type"]):
        others.append("image_processor_type")
    if others:
        raise InputError(
            f"we cannot follow its preprocessor's {min(others)} = {stated[min(others)]!r:.80}. "
            "With `pixel_scaling=None`, the model takes what that preprocessor gives"
        )
    factor, channels = stated["rescale_factor"], config.get("num_channels", 3)
    moments = (stated["image_mean"], stated["image_std"]) if stated["do_normalize"] else (0, 1)
    rows = [
        np.broadcast_to(each, channels) / (factor if stated["do_rescale"] else 1)
        for each in moments
    ]
    return [tuple(row.tolist()) for row in rows]


def weights(config: Config) -> Table:
    inputs = attention("self_attention", "attention.attention", "query key value")
    block: Table = {
        **with_biases(inputs, config.get("qkv_bias", True)),
        "self_attention.output_dense": linear("attention.output.dense"),
        "self_attention_residual.norm": "layernorm_before",
        "feed_forward.intermediate_dense": linear("intermediate.dense"),
        "feed_forward.output_dense": linear("output.dense"),
        "feed_forward_residual.norm": "layernorm_after",
    }
    embeddings: Table = {
        "patch_embedding.kernel": Stored("patch_embeddings.projection.weight", (ChannelsFirst(),)),
        "patch_embedding.bias": "patch_embeddings.projection.bias",
        "patch_embedding.class_token": Stored("cls_token", (Squeeze(), Squeeze())),
        "encoder_positions.embeddings": Stored("position_embeddings", (Squeeze(),)),
    }
    return {
        **inside("", "embeddings.", embeddings),
        **inside("encoder_layers.{}.", "encoder.layer.{}.", block),
        "encoder_norm": "layernorm",
    }


def heads(config: Config) -> dict[str, Head]:
    table: Table = {"output_dense": linear("classifier")}
    return {"classify": Head("ViTForImageClassification", {"head_dropout": 0.0}, table)}


FAMILY = Family(
    ImageEncoder,
    "ViTModel",
    arguments,
    weights,
    prefix="vit.",
    renames=_RENAMES,
    adapter_renames=_ADAPTER_RENAMES,
    heads=heads,
    unused=r"pooler\..*",
    has_preprocessor=True,
)
