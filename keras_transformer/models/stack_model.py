"""What the three models share: their arguments, and how sublayers are made from them."""

from collections.abc import Sequence
from typing import Any, TypeVar

import keras

from keras_transformer.backend.basics import Shape
from keras_transformer.errors import InputError, check_at_least, check_choice, check_number
from keras_transformer.layers.block import Block, LayerOptions
from keras_transformer.layers.positional_encoding import (
    FairseqPositionalEncoding,
    LearnedPositionalEncoding,
    PositionalEncoding,
)
from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS, BucketedPositions
from keras_transformer.layers.residual import NORMS, LayerNorm
from keras_transformer.layers.sublayers import built
from keras_transformer.models.base import BaseModel
from keras_transformer.models.stack import Positions

POSITIONS = ("sinusoidal", "learned", *RELATIVE_POSITIONS, "bucketed", "fairseq", None)
# The layer options that may be a sequence, which repeats over the layers of a stack
_BY_LAYER = ("rotary_base", "attention_window")
Layer = TypeVar("Layer", bound=Block)


class StackModel(LayerOptions, BaseModel):
    """A model keeps its arguments and builds at once, since no weight depends on the input.

    Checkpoints hold weights and dropout seeds in the order in which its `build` makes them.
    """

    input_names: tuple[str, ...] = ("token_ids",)
    skip_first_norm = False

    vocabulary_size: int
    num_layers: int
    hidden_dim: int
    positions: str | None
    max_length: int
    num_buckets: int
    max_bucket_distance: int
    scale_embeddings: bool
    normalize_embeddings: bool
    pad_token_id: int | None
    rotary_base: float | Sequence[float]
    attention_window: int | Sequence[int | None] | None

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        patterns = {n: tuple(arguments[n]) for n in _BY_LAYER if isinstance(arguments[n], list)}
        super()._keep_arguments(arguments | patterns)
        check_at_least(1, vocabulary_size=self.vocabulary_size, hidden_dim=self.hidden_dim)
        check_at_least(1, num_layers=self.num_layers, max_length=self.max_length)
        check_at_least(4, num_buckets=self.num_buckets)
        check_at_least(self.num_buckets // 2 + 1, max_bucket_distance=self.max_bucket_distance)
        check_choice("positions", self.positions, POSITIONS)
        self._check_ids(pad_token_id=self.pad_token_id)

    def _check_ids(self, **ids: int | None) -> None:
        check_at_least(0, **ids)
        check_number(0, below=self.vocabulary_size, **ids)

    @property
    def _sequence_shape(self) -> Shape:
        return (None, None, self.hidden_dim)

    @property
    def _embedding_scale(self) -> float:
        return self.hidden_dim**0.5 if self.scale_embeddings else 1.0

    def _new_token_embedding(self, tie_weights: bool = True) -> keras.layers.ReversibleEmbedding:
        return built(self, new_table(self, "token_embedding", tie_weights), (None, None))

    def _new_positions(self, name: str, *, causal: bool, length: int | None = None) -> Positions:
        """None for the kinds that act inside each layer."""
        shape, dtype = self._sequence_shape, self.dtype_policy
        if self.positions == "sinusoidal":
            return built(self, PositionalEncoding(dtype=dtype, name=name), shape)
        if self.positions == "fairseq":
            return built(self, FairseqPositionalEncoding(dtype=dtype, name=name), shape)
        if self.positions == "learned":
            learned = LearnedPositionalEncoding(length or self.max_length, dtype=dtype, name=name)
            return built(self, learned, shape)
        return self._new_position_bias(name, causal) if self.positions == "bucketed" else None

    def _new_position_bias(self, name: str, causal: bool) -> BucketedPositions:
        sizes = (self.num_heads, self.num_buckets, self.max_bucket_distance)
        bias = BucketedPositions(*sizes, causal, dtype="float32", name=name)
        return built(self, bias, (None, None))

    def _new_norm(self, name: str, wanted: bool) -> LayerNorm | None:
        if not wanted:
            return None
        kind, dtype = NORMS[self.norm], self.dtype_policy
        norm = kind(self.layer_norm_epsilon, self.use_bias, dtype=dtype, name=name)
        return built(self, norm, self._sequence_shape)

    def _new_layers(
        self, kind: type[Layer], name: str, count: int, *, has_source: bool = False
    ) -> list[Layer]:
        """Layers with a source attend densely: an `attention_method` is then the encoder's."""
        options = {name: getattr(self, name) for name in LayerOptions.__annotations__}
        options["positions"] = self.positions if self.positions in RELATIVE_POSITIONS else None
        options["attention_method"] = None if has_source else self.attention_method
        options["dtype"] = self.dtype_policy
        layers = []
        for depth in range(count):
            own = {each: _at_depth(each, getattr(self, each), depth) for each in _BY_LAYER}
            own["skip_first_norm"] = self.skip_first_norm and depth == 0
            layers.append(kind(**options, **own, name=f"{name}_{depth}"))
        shapes = [self._sequence_shape] * (2 if has_source else 1)
        return [built(self, layer, *shapes) for layer in layers]

    def _signatures(self) -> dict[str, Any]:
        specs = id_specs(*self.input_names)
        return {"serve": specs if len(specs) > 1 else specs["token_ids"]}


def new_table(
    model: StackModel, name: str, tie_weights: bool = True
) -> keras.layers.ReversibleEmbedding:
    """A (vocabulary, width) table for the model's tokens, not yet built."""
    initializer = keras.initializers.RandomNormal(stddev=model.hidden_dim**-0.5)
    with keras.RematScope(None):  # It would save nothing, and JAX would trace `reverse`.
        return keras.layers.ReversibleEmbedding(
            model.vocabulary_size,
            model.hidden_dim,
            tie_weights,
            embeddings_initializer=initializer,
            dtype=model.dtype_policy,
            name=name,
        )


def id_specs(*names: str) -> dict[str, keras.InputSpec]:
    return {name: keras.InputSpec("int32", (None, None), name=name) for name in names}


def _at_depth(name: str, value: Any, depth: int) -> Any:
    if not isinstance(value, tuple):
        return value
    if not value:
        raise InputError(f"`{name}` must be one value, or one for each layer, but is empty.")
    return value[depth % len(value)]
