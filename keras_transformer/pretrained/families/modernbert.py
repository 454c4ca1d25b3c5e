"""ModernBERT (Warner et al., 2024): a pre-norm, gated, rotary encoder, local in most layers."""

from typing import Any

from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.pretrained.family import MASKED, OUTPUT_TABLE, Config, Family, Head
from keras_transformer.pretrained.table import Split, Table, inside, linear, with_biases

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def arguments(config: Config) -> dict[str, Any]:
    depth, every = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [_LOCAL if n % every else _GLOBAL for n in range(depth)]
    reach = config.get("local_attention", 128) // 2
    config.require(sliding_window=reach)
    windows = {_GLOBAL: None, _LOCAL: reach + 1}
    bases = {
        _GLOBAL: _rotary_base(config, _GLOBAL, config.get("global_rope_theta", 160_000)),
        _LOCAL: _rotary_base(config, _LOCAL, config.get("local_rope_theta", 10_000)),
    }
    if len(kinds) != depth or set(kinds) - windows.keys():
        raise config.inexpressible("layer_types")
    return {
        "vocabulary_size": config["vocab_size"],
        "num_layers": depth,
        "num_heads": config["num_attention_heads"],
        "hidden_dim": config["hidden_size"],
        "intermediate_dim": config["intermediate_size"],
        "activation": config.activation(config.get("hidden_activation", "gelu")),
        "gated": True,
        "use_bias": any(config.get(f"{part}_bias") for part in ("attention", "mlp", "norm")),
        "dropout": config.get("embedding_dropout", 0.0),
        "attention_dropout": config.get("attention_dropout", 0.0),
        "activation_dropout": config.get("mlp_dropout", 0.0),
        "layer_norm_epsilon": config.get("norm_eps", 1e-5),
        "normalize_first": True,
        "normalize_embeddings": True,
        "skip_first_norm": True,
        "positions": "rotary",
        "rotary_base": [bases[kind] for kind in kinds],
        "attention_window": [windows[kind] for kind in kinds],
        "max_length": config.get("max_position_embeddings", 8192),
        "num_segments": 0,
        "scale_embeddings": False,
        "pad_token_id": config.get("pad_token_id", 50283),
    }


def _rotary_base(config: Config, kind: str, default: float | None) -> float:
    stated = config.get("rope_parameters") or {}
    if stated.keys() - {_GLOBAL, _LOCAL}:
        raise config.inexpressible("rope_parameters")
    rotary = (stated.get(kind) or {}) | (config.get("rope_scaling") or {})
    Config(config | rotary).require(rope_type="default", type="default", partial_rotary_factor=1.0)
    # Older configs leave the local base empty where it is the global one.
    return rotary.get("rope_theta", default) or config["global_rope_theta"]


def weights(config: Config) -> Table:
    projections: Table = {
        "self_attention.query_dense": linear("attn.Wqkv", Split(0, 3)),
        "self_attention.key_dense": linear("attn.Wqkv", Split(1, 3)),
        "self_attention.value_dense": linear("attn.Wqkv", Split(2, 3)),
        "self_attention.output_dense": linear("attn.Wo"),
    }
    feed_forward: Table = {
        "feed_forward.gate_dense": linear("mlp.Wi", Split(0, 2)),
        "feed_forward.intermediate_dense": linear("mlp.Wi", Split(1, 2)),
        "feed_forward.output_dense": linear("mlp.Wo"),
    }
    block = with_biases(projections, config.get("attention_bias"))
    block |= with_biases(feed_forward, config.get("mlp_bias"))
    norms: Table = {
        "encoder_embedding_norm": "embeddings.norm",
        "encoder_layers.{}.self_attention_residual.norm": "layers.{}.attn_norm",
        "encoder_layers.{}.feed_forward_residual.norm": "layers.{}.mlp_norm",
        "encoder_norm": "final_norm",
    }
    return {
        "token_embedding": "embeddings.tok_embeddings",
        **inside("encoder_layers.{}.", "layers.{}.", block),
        **with_biases(norms, config.get("norm_bias")),
    }


def heads(config: Config) -> dict[str, Head]:
    pooling = {"cls": "first", "mean": "mean"}.get(config.get("classifier_pooling", "cls"))
    if not pooling:
        raise config.inexpressible("classifier_pooling")
    hidden = {
        "head_activation": config.activation(config.get("classifier_activation", "gelu")),
        "head_bias": bool(config.get("classifier_bias") or config.get("norm_bias")),
    }
    shared = hidden | {"head_norm": True, "head_dropout": config.get("classifier_dropout", 0.0)}
    layers: Table = {
        **with_biases({"hidden_dense": linear("head.dense")}, config.get("classifier_bias")),
        **with_biases({"hidden_norm": "head.norm"}, config.get("norm_bias")),
    }
    table = layers | {"output_dense": linear("classifier")}
    return {
        "classify": Head(
            "ModernBertForSequenceClassification", shared | {"pooling": pooling}, table
        ),
        "tag": Head("ModernBertForTokenClassification", shared, table),
        MASKED: Head(
            "ModernBertForMaskedLM",
            hidden | {"use_output_bias": bool(config.get("decoder_bias", True))},
            layers | {"output_embedding": "decoder", "output_bias": "decoder"},
        ),
    }


FAMILY = Family(
    EncoderModel,
    "ModernBertModel",
    arguments,
    weights,
    prefix="model.",
    logits={OUTPUT_TABLE: linear("decoder.weight")},
    heads=heads,
    unused=r"(head|decoder)\..*",
)
