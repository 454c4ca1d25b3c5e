"""GPT-2 (Radford et al., 2019)."""

from typing import Any

import numpy as np

from keras_transformer.models.language_model import LanguageModel
from keras_transformer.pretrained.family import Config, Family, attention_names, inside


def _arguments(config: Config) -> dict[str, Any]:
    config.require(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    return {
        "vocabulary_size": config["vocab_size"],
        "num_layers": config["n_layer"],
        "num_heads": config["n_head"],
        "hidden_dim": config["n_embd"],
        "intermediate_dim": config.get("n_inner") or 4 * config["n_embd"],
        "activation": config.activation(config.get("activation_function", "gelu_new")),
        "dropout": config.get("resid_pdrop", 0.1),
        "attention_dropout": config.get("attn_pdrop", 0.1),
        "layer_norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "normalize_first": True,
        "positions": "learned",
        "max_length": config.get("n_positions", 1024),
        "scale_embeddings": False,
        "pad_token_id": None,
        "end_token_id": config.end_token_id(),
    }


def _convert(path: str, array: np.ndarray, model: LanguageModel) -> np.ndarray:
    """Queries, keys and values are the thirds of one projection."""
    for third, role in enumerate(("query_dense", "key_dense", "value_dense")):
        if role in path:
            return np.array_split(array, 3, axis=-1)[third]
    return array


_BLOCK = {
    **attention_names("self_attention", "attn", "c_attn c_attn c_attn c_proj"),
    "self_attention_residual.norm": "ln_1",
    "feed_forward.intermediate_dense": "mlp.c_fc",
    "feed_forward.output_dense": "mlp.c_proj",
    "feed_forward_residual.norm": "ln_2",
}
FAMILY = Family(
    LanguageModel,
    _arguments,
    {"token_embedding": "wte", "decoder_positions": "wpe", "decoder_norm": "ln_f"}
    | inside("decoder_layers.{}", "h.{}", _BLOCK),
    prefix="transformer.",
    convert=_convert,
    unused=r"h\.\d+\.attn\.(masked_)?bias",  # The causal mask
    linear_kernels=False,
)
