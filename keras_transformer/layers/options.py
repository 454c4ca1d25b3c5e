"""The options of encoder and decoder layers, and so of the models."""

import dataclasses
import inspect
from typing import Any

from keras_transformer.layers.activations import activation_of
from keras_transformer.layers.attention.method import AttentionMethod, method_of
from keras_transformer.layers.norms import NORMS
from keras_transformer.layers.relative_positions import ROTARY_PAIRINGS
from keras_transformer_runtime.errors import (
    check_at_least,
    check_choice,
    check_number,
    check_positive,
)
from keras_transformer_runtime.options import names_of, option


@dataclasses.dataclass(kw_only=True)
class LayerOptions:
    """Each reaches the sublayers that have an argument of its name. Defaults are the paper's."""

    key_dim: int | None = option(None, "The size of a head's queries and keys; width / heads.")
    value_dim: int | None = option(None, "The size of a head's values; width / heads.")
    num_key_value_heads: int | None = option(
        None, "Grouped-query attention: heads share so many keys and values, and the cache shrinks."
    )
    attention_dropout: float = option(0.0, "The dropout rate of the attention weights.")
    activation_dropout: float = option(0.0, "The dropout rate inside the feed-forward network.")
    activation: Any = option("relu", 'A Keras activation, its name, or "gelu_tanh".')
    gated: bool = option(False, 'A gated feed-forward network: SwiGLU with "silu", or GEGLU.')
    use_bias: bool = option(True, "Whether projections and layer norms have biases.")
    norm: str = option("layer", '"layer" for layer normalisation, or "rms" for RMSNorm.')
    layer_norm_epsilon: float = option(1e-5, "Added to the variance in either norm.")
    normalize_first: bool = option(False, "Pre-norm. A stack then needs one more norm at its end.")
    rotary_base: float = option(10000, "The base of the wavelengths of rotary positions.")
    rotary_pairing: str = option(
        "halves", 'Rotary pairs feature i with i + size / 2 ("halves") or i + 1 ("adjacent").'
    )
    use_xla: bool = option(False, "Compile attention with XLA. TF Serving cannot run the result.")
    attention_block_size: int | None = option(
        None, "Attend in tiles of this size, with memory linear in the length."
    )
    attention_window: int | None = option(
        None, "Self-attention reaches only keys fewer than this many positions away."
    )
    attention_method: AttentionMethod | None = option(
        None, "Another way for self-attention to attend, from `keras_transformer.attention`."
    )

    def __post_init__(self) -> None:
        check_at_least(1, key_dim=self.key_dim, value_dim=self.value_dim)
        check_at_least(1, num_key_value_heads=self.num_key_value_heads)
        check_at_least(1, attention_block_size=self.attention_block_size)
        check_at_least(1, attention_window=self.attention_window)
        check_number(0, below=1, attention_dropout=self.attention_dropout)
        check_number(0, below=1, activation_dropout=self.activation_dropout)
        check_positive(layer_norm_epsilon=self.layer_norm_epsilon, rotary_base=self.rotary_base)
        check_choice("norm", self.norm, NORMS)
        check_choice("rotary_pairing", self.rotary_pairing, ROTARY_PAIRINGS)
        self.activation = activation_of(self.activation)
        self.attention_method = method_of(self.attention_method)


def options_for(kind: type, owner: Any) -> dict[str, Any]:
    """The layer options of `owner` that the class `kind` takes, and its dtype."""
    taken = inspect.signature(kind).parameters
    options = {name: getattr(owner, name) for name in names_of(LayerOptions) if name in taken}
    return options | {"dtype": owner.dtype_policy}
