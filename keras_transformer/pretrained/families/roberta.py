"""RoBERTa (Liu et al., 2019) and XLM-RoBERTa (Conneau et al., 2020), as differences from BERT."""

import dataclasses
import functools
from typing import Any

from keras_transformer.pretrained.families import bert
from keras_transformer.pretrained.family import MASKED, OUTPUT_TABLE, Config, Head, masked_head
from keras_transformer.pretrained.table import Offset, Stored, Table, linear


def arguments(config: Config) -> dict[str, Any]:
    """Its positions count on from the id of padding."""
    padding, ours = config.get("pad_token_id", 1), bert.arguments(config)
    return ours | {"pad_token_id": padding, "max_length": ours["max_length"] - padding - 1}


def weights(config: Config) -> Table:
    unread = Offset(config.get("pad_token_id", 1) + 1)
    positions = Stored("embeddings.position_embeddings", (unread,))
    return bert.weights(config) | {"encoder_positions": positions}


def heads(config: Config, name: str = "Roberta") -> dict[str, Head]:
    berts = bert.heads(config, name)
    table: Table = {
        "hidden_dense": linear("classifier.dense"),
        "output_dense": linear("classifier.out_proj"),
    }
    modules = (f"lm_head.{each}" for each in ("dense", "layer_norm", "decoder", "bias"))
    masked = masked_head(name, "gelu", *modules)  # Whatever activation its layers have
    return berts | {"classify": berts["classify"]._replace(weights=table), MASKED: masked}


FAMILY = dataclasses.replace(
    bert.FAMILY,
    class_name="RobertaModel",
    arguments=arguments,
    weights=weights,
    prefix="roberta.",
    logits={OUTPUT_TABLE: linear("lm_head.decoder.weight")},
    heads=heads,
    unused=rf"lm_head\..*|{bert.FAMILY.unused}",
    positions_follow_padding=True,
)
XLM_FAMILY = dataclasses.replace(
    FAMILY, class_name="XLMRobertaModel", heads=functools.partial(heads, name="XLMRoberta")
)
