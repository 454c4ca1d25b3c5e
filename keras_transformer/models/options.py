"""The options of the models, beside those of their layers."""

import dataclasses

from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS
from keras_transformer.models.presets import preset_named
from keras_transformer_runtime.errors import check_at_least, check_choice, check_positive
from keras_transformer_runtime.options import option

POSITIONS = ("sinusoidal", "learned", *RELATIVE_POSITIONS, "bucketed", None)


@dataclasses.dataclass(kw_only=True)
class StackOptions:
    """The defaults are the paper's base model."""

    num_layers: int = option(6, "The depth.")
    num_heads: int = option(8, "The number of attention heads.")
    hidden_dim: int = option(512, "The width.")
    intermediate_dim: int = option(2048, "The inner width of the feed-forward networks.")
    dropout: float = option(0.1, "The dropout rate of the embeddings and each sublayer's output.")
    positions: str | None = option(
        "sinusoidal", '"sinusoidal", "learned", "rotary", "alibi", "bucketed" (T5\'s) or None.'
    )
    max_length: int = option(1088, "How many positions are learned. Other kinds have no limit.")
    num_buckets: int = option(32, "How many ranges of distance bucketed positions tell apart.")
    max_bucket_distance: int = option(128, "From this distance on, all share the last bucket.")
    scale_embeddings: bool = option(True, "Multiply the token embeddings by √hidden_dim.")
    normalize_embeddings: bool = option(False, "Put a norm after the embeddings, as BERT does.")
    pad_token_id: int | None = option(0, "The id that is padding where no mask is given, if any.")

    def __post_init__(self) -> None:
        check_at_least(1, num_layers=self.num_layers, hidden_dim=self.hidden_dim)
        check_at_least(1, num_heads=self.num_heads, max_length=self.max_length)
        check_at_least(4, num_buckets=self.num_buckets)
        check_at_least(self.num_buckets // 2 + 1, max_bucket_distance=self.max_bucket_distance)
        check_choice("positions", self.positions, POSITIONS)


@dataclasses.dataclass(kw_only=True)
class OutputOptions:
    """Of the models that give logits."""

    tie_embeddings: bool = option(True, "Use the embedding table as the output projection too.")
    use_output_bias: bool = option(False, "Add a trained bias to the logits.")
    output_scale: float = option(1.0, "A factor on the states before the output projection.")
    recipe: str = option("base", "The preset whose way of training `compile` follows.")

    def __post_init__(self) -> None:
        check_positive(output_scale=self.output_scale)
        preset_named(self.recipe)
