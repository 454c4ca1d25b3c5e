"""DistilBERT (Sanh et al., 2019): BERT without segments, under other names."""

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
    config.require(  # Transformers lets these names overrule the family's own.
        hidden_size=config["dim"],
        num_attention_heads=config["n_heads"],
        num_hidden_layers=config["n_layers"],
    )
    return {
        "vocabulary_size": config["vocab_size"],
        "num_layers": config["n_layers"],
        "num_heads": config["n_heads"],
        "hidden_dim": config["dim"],
        "intermediate_dim": config["hidden_dim"],
        "activation": config.activation(config.get("activation", "gelu")),
        "dropout": config.get("dropout", 0.1),
        "attention_dropout": config.get("attention_dropout", 0.1),
        "layer_norm_epsilon": 1e-12,
        "positions": "learned",  # Sinusoids, where it has them, are stored as a table too.
        "max_length": config.get("max_position_embeddings", 512),
        "num_segments": 0,
        "scale_embeddings": False,
        "normalize_embeddings": True,
        "pad_token_id": config.get("pad_token_id", 0),
    }


def weights(config: Config) -> Table:
    block: Table = {
        **attention("self_attention", "attention", "q_lin k_lin v_lin out_lin"),
        "self_attention_residual.norm": "sa_layer_norm",
        "feed_forward.intermediate_dense": linear("ffn.lin1"),
        "feed_forward.output_dense": linear("ffn.lin2"),
        "feed_forward_residual.norm": "output_layer_norm",
    }
    return {
        "token_embedding": "embeddings.word_embeddings",
        "encoder_positions": "embeddings.position_embeddings",
        "encoder_embedding_norm": "embeddings.LayerNorm",
        **inside("encoder_layers.{}.", "transformer.layer.{}.", block),
    }


def heads(config: Config) -> dict[str, Head]:
    output: Table = {"output_dense": linear("classifier")}
    activation = config.activation(config.get("activation", "gelu"))
    modules = ("vocab_transform", "vocab_layer_norm", "vocab_projector")
    return {
        "classify": Head(
            "DistilBertForSequenceClassification",
            {"head_activation": "relu", "head_dropout": config.get("seq_classif_dropout", 0.2)},
            {"hidden_dense": linear("pre_classifier"), **output},
        ),
        "tag": Head(
            "DistilBertForTokenClassification", {"head_dropout": config.get("dropout", 0.1)}, output
        ),
        MASKED: masked_head("DistilBert", activation, *modules),
    }


FAMILY = Family(
    EncoderModel,
    "DistilBertModel",
    arguments,
    weights,
    prefix="distilbert.",
    logits={OUTPUT_TABLE: linear("vocab_projector.weight")},
    heads=heads,
    unused=r"vocab_(transform|layer_norm|projector)\..*|embeddings\.position_ids",
)
