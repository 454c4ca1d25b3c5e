"""BERT (Devlin et al., 2019), without its head that tells whether two sentences follow."""

from typing import Any

from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.pretrained.family import (
    MASKED,
    OUTPUT_TABLE,
    Config,
    Family,
    Head,
    masked_head,
)
from keras_transformer.pretrained.table import Table, attention, inside, linear


def arguments(config: Config) -> dict[str, Any]:
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    return {
        "vocabulary_size": config["vocab_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "hidden_dim": config["hidden_size"],
        "intermediate_dim": config["intermediate_size"],
        "activation": config.activation(config.get("hidden_act", "gelu")),
        "dropout": config.get("hidden_dropout_prob", 0.1),
        "attention_dropout": config.get("attention_probs_dropout_prob", 0.1),
        "layer_norm_epsilon": config.get("layer_norm_eps", 1e-12),
        "positions": "learned",
        "max_length": config.get("max_position_embeddings", 512),
        "num_segments": config.get("type_vocab_size", 2),
        "scale_embeddings": False,
        "normalize_embeddings": True,
        "pad_token_id": config.get("pad_token_id", 0),
    }


def weights(config: Config) -> Table:
    block: Table = {
        **attention("self_attention", "attention", "self.query self.key self.value output.dense"),
        "self_attention_residual.norm": "attention.output.LayerNorm",
        "feed_forward.intermediate_dense": linear("intermediate.dense"),
        "feed_forward.output_dense": linear("output.dense"),
        "feed_forward_residual.norm": "output.LayerNorm",
    }
    return {
        "token_embedding": "embeddings.word_embeddings",
        "segment_embedding": "embeddings.token_type_embeddings",
        "encoder_positions": "embeddings.position_embeddings",
        "encoder_embedding_norm": "embeddings.LayerNorm",
        **inside("encoder_layers.{}.", "encoder.layer.{}.", block),
    }


def heads(config: Config, name: str = "Bert") -> dict[str, Head]:
    rate = config.get("classifier_dropout")
    dropout = {"head_dropout": config.get("hidden_dropout_prob", 0.1) if rate is None else rate}
    output: Table = {"output_dense": linear("classifier")}
    activation = config.activation(config.get("hidden_act", "gelu"))
    modules = ("transform.dense", "transform.LayerNorm", "decoder", "bias")
    return {
        "classify": Head(
            f"{name}ForSequenceClassification",
            {"head_activation": "tanh", **dropout},
            {"hidden_dense": linear("bert.pooler.dense"), **output},
        ),
        "tag": Head(f"{name}ForTokenClassification", dropout, output),
        MASKED: masked_head(name, activation, *(f"cls.predictions.{each}" for each in modules)),
    }


FAMILY = Family(
    EncoderModel,
    "BertModel",
    arguments,
    weights,
    prefix="bert.",
    logits={OUTPUT_TABLE: linear("cls.predictions.decoder.weight")},
    heads=heads,
    unused=r"(pooler|cls)\..*|embeddings\.(position|token_type)_ids",
)
