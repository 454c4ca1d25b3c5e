"""T5 and Flan-T5 (Raffel et al., 2020; Chung et al., 2022)."""

from typing import Any

import numpy as np

from keras_transformer.models.transformer import Transformer
from keras_transformer.pretrained.family import Config, Family, attention_names, inside


def _arguments(config: Config) -> dict[str, Any]:
    kind, dropout = config.get("feed_forward_proj", "relu"), config.get("dropout_rate", 0.1)
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    is_scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return {
        "vocabulary_size": config["vocab_size"],
        "num_layers": config["num_layers"],
        "num_decoder_layers": config.get("num_decoder_layers"),
        "num_heads": config["num_heads"],
        "hidden_dim": config["d_model"],
        "intermediate_dim": config["d_ff"],
        "key_dim": config["d_kv"],
        "value_dim": config["d_kv"],
        "activation": config.activation(config.get("dense_act_fn", activation)),
        "gated": kind.startswith("gated-"),
        "norm": "rms",
        "normalize_first": True,
        "layer_norm_epsilon": config.get("layer_norm_epsilon", 1e-6),
        "use_bias": False,
        "positions": "bucketed",
        "num_buckets": config.get("relative_attention_num_buckets", 32),
        "max_bucket_distance": config.get("relative_attention_max_distance", 128),
        "scale_embeddings": False,
        "output_scale": config["d_model"] ** -0.5 if is_scaled else 1.0,
        "pad_token_id": config.get("pad_token_id", 0),
        "start_token_id": config.get("decoder_start_token_id") or config.get("pad_token_id", 0),
        "end_token_id": config.get("eos_token_id", 1),
    } | dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout)


def _side(side: str) -> dict[str, str]:
    last = "layer.2" if side == "decoder" else "layer.1"
    block = {
        **attention_names("self_attention", "layer.0.SelfAttention", "q k v o"),
        "self_attention_residual.norm": "layer.0.layer_norm",
        **attention_names("cross_attention", "layer.1.EncDecAttention", "q k v o"),
        "cross_attention_residual.norm": "layer.1.layer_norm",
        "feed_forward.gate_dense": f"{last}.DenseReluDense.wi_0",
        "feed_forward.intermediate_dense": (
            f"{last}.DenseReluDense.wi|{side}.block.{{}}.{last}.DenseReluDense.wi_1"
        ),
        "feed_forward.output_dense": f"{last}.DenseReluDense.wo",
        "feed_forward_residual.norm": f"{last}.layer_norm",
    }
    return inside(f"{side}_layers.{{}}", f"{side}.block.{{}}", block) | {
        f"{side}_positions": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{side}_norm": f"{side}.final_layer_norm",
    }


def _convert(path: str, array: np.ndarray, model: Transformer) -> np.ndarray:
    """T5 does not divide its scores by √dₖ, so its queries make up for our doing so."""
    return array * model.key_dim**0.5 if "query_dense" in path else array


FAMILY = Family(
    Transformer,
    _arguments,
    {"token_embedding": "shared|encoder.embed_tokens|decoder.embed_tokens"}
    | _side("encoder")
    | _side("decoder"),
    convert=_convert,
    unused=r".*EncDecAttention\.relative_attention_bias\.weight",
)
