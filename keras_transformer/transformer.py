"""The encoder-decoder model: Figure 1 of the paper."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import BACKEND, Tensor
from keras_transformer.decoding.beam_update import BeamRules
from keras_transformer.decoding.step import SearchResult
from keras_transformer.errors import InputError, check_at_least, check_choice
from keras_transformer.generation import MAX_EXTRA_TOKENS, search_translations
from keras_transformer.layers.base import arguments_of, register
from keras_transformer.layers.decoder_layer import DecoderLayer
from keras_transformer.layers.dropout import ReplicaDropout
from keras_transformer.layers.encoder_layer import EncoderLayer
from keras_transformer.layers.layer_norm import LayerNorm
from keras_transformer.layers.learned_positional_encoding import LearnedPositionalEncoding
from keras_transformer.layers.positional_encoding import PositionalEncoding
from keras_transformer.layers.projection import look_up
from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS
from keras_transformer.optimization.token_model import TokenModel
from keras_transformer.presets import preset_named
from keras_transformer.token_ids import END_ID, PAD_ID, START_ID

_INPUT_NAMES = ("encoder_token_ids", "decoder_token_ids")
# Arguments that go to every encoder and decoder layer under the same name.
_LAYER_OPTIONS = (
    *("intermediate_dim", "num_heads", "dropout", "key_dim", "value_dim", "attention_dropout"),
    *("activation_dropout", "activation", "layer_norm_epsilon", "normalize_first", "use_xla"),
    *("attention_block_size", "attention_window"),
)


@register
class Transformer(TokenModel):
    """The Transformer of "Attention Is All You Need". The defaults are its base model.

    Call it with `{"encoder_token_ids": (batch, source length), "decoder_token_ids": (batch,
    length)}`, where 0 is padding. It returns float32 logits, (batch, length, vocabulary_size).

    Args:
        vocabulary_size: The number of tokens, shared by source, target and output.
        num_layers: The depth of the encoder, and of the decoder unless that is given.
        hidden_dim: The width.
        dropout: The dropout rate of the embeddings and of each sublayer's output.
        positions: "sinusoidal", "learned", "rotary", "alibi" or None.
        max_length: How many positions are learned. The other kinds have no limit.
        recipe: The preset whose way of training `compile` follows. It changes no size.

    The other arguments are those of `EncoderLayer`.

    >>> model = kt.Transformer.from_preset("tiny", vocabulary_size=100)
    >>> ids = np.array([[5, 6, 3]])
    >>> tuple(model({"encoder_token_ids": ids, "decoder_token_ids": ids}).shape)
    (1, 3, 100)
    """

    def __init__(
        self,
        vocabulary_size: int,
        *,
        num_layers: int = 6,
        num_heads: int = 8,
        hidden_dim: int = 512,
        intermediate_dim: int = 2048,
        dropout: float = 0.1,
        num_decoder_layers: int | None = None,
        use_xla: bool = False,
        positions: str | None = "sinusoidal",
        max_length: int = 1088,
        key_dim: int | None = None,
        value_dim: int | None = None,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        activation: Any = "relu",
        layer_norm_epsilon: float = 1e-5,
        normalize_first: bool = False,
        attention_block_size: int | None = None,
        attention_window: int | None = None,
        recipe: str = "base",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(END_ID + 1, vocabulary_size=vocabulary_size)
        check_at_least(1, num_layers=num_layers, num_decoder_layers=num_decoder_layers)
        check_at_least(1, hidden_dim=hidden_dim, max_length=max_length)
        check_choice("positions", positions, ("sinusoidal", "learned", *RELATIVE_POSITIONS, None))
        preset_named(recipe)
        self.vocabulary_size = vocabulary_size
        self.num_layers = num_layers
        self.num_heads = num_heads
        self.hidden_dim = hidden_dim
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.num_decoder_layers = num_decoder_layers or num_layers
        self.use_xla = use_xla
        self.positions = positions
        self.max_length = max_length
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.attention_dropout = attention_dropout
        self.activation_dropout = activation_dropout
        self.activation = keras.activations.get(activation)
        self.layer_norm_epsilon = layer_norm_epsilon
        self.normalize_first = normalize_first
        self.attention_block_size = attention_block_size
        self.attention_window = attention_window
        self.recipe = recipe
        self.build()  # No weight depends on the input, so they can all exist at once.

    @classmethod
    def from_preset(cls, name: str, vocabulary_size: int, **overrides: Any) -> "Transformer":
        """An untrained "tiny", "base" or "big" model, with any argument changed."""
        return cls(vocabulary_size, recipe=name, **preset_named(name).model | overrides)

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        dtype, shape = self.dtype_policy, (None, None, self.hidden_dim)
        options = {name: getattr(self, name) for name in _LAYER_OPTIONS} | {"dtype": dtype}
        options["positions"] = self.positions if self.positions in RELATIVE_POSITIONS else None

        def built(layer: Any, *shapes: tuple) -> Any:
            layer.build(*shapes)
            return layer

        def positions(name: str) -> Any:
            if self.positions == "learned":
                return built(
                    LearnedPositionalEncoding(self.max_length, dtype=dtype, name=name), shape
                )
            return (
                PositionalEncoding(dtype=dtype, name=name)
                if self.positions == "sinusoidal"
                else None
            )

        def final_norm(name: str) -> Any:
            norm = LayerNorm(self.layer_norm_epsilon, dtype=dtype, name=name)
            return built(norm, shape) if self.normalize_first else None

        embedding = keras.layers.ReversibleEmbedding(
            self.vocabulary_size,
            self.hidden_dim,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=self.hidden_dim**-0.5),
            dtype=dtype,
            name="token_embedding",
        )
        self.token_embedding = built(embedding, (None, None))
        self.encoder_positions = positions("encoder_positions")
        self.encoder_layers = [
            built(EncoderLayer(**options, name=f"encoder_{index}"), shape)
            for index in range(self.num_layers)
        ]
        self.encoder_norm = final_norm("encoder_norm")
        self.decoder_positions = positions("decoder_positions")
        self.decoder_layers = [
            built(DecoderLayer(**options, name=f"decoder_{index}"), shape, shape)
            for index in range(self.num_decoder_layers)
        ]
        self.decoder_norm = final_norm("decoder_norm")
        self.embedding_dropout = ReplicaDropout(self.dropout, dtype=dtype, name="dropout")

    def call(self, inputs: Mapping[str, Tensor], training: bool | None = None) -> Tensor:
        return self._logits(self._final_states(inputs, training))

    def encode(self, encoder_token_ids: Tensor, *, training: bool | None = None) -> Tensor:
        """(batch, source length) ids -> (batch, source length, hidden_dim)."""
        return self._encode(_token_ids("encoder_token_ids", encoder_token_ids), training)

    def decode(
        self,
        decoder_token_ids: Tensor,
        encoder_sequence: Tensor,
        encoder_padding_mask: Tensor | None = None,
        *,
        training: bool | None = None,
    ) -> Tensor:
        """Logits for (batch, length) ids, given `encode`'s result and `encoder_token_ids != 0`."""
        token_ids = _token_ids("decoder_token_ids", decoder_token_ids)
        return self._logits(
            self._decode(token_ids, encoder_sequence, encoder_padding_mask, training)
        )

    def attention_scores(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """(batch, layers, heads, queries, keys) weights under "encoder", "decoder" and "cross"."""
        found: dict[str, list[Tensor]] = {"encoder": [], "decoder": [], "cross": []}
        self._final_states(inputs, False, found)
        return {kind: ops.stack(layers, axis=1) for kind, layers in found.items()}

    def generate(self, encoder_token_ids: Tensor, **options: Any) -> Tensor:
        """The best translation that `search` finds: (batch, length) ids, ending in 3, then 0s."""
        return self.search(encoder_token_ids, **options).token_ids[:, 0]

    def search(
        self,
        encoder_token_ids: Tensor,
        *,
        num_beams: int = 4,
        length_penalty: float = 0.6,
        max_extra_tokens: int = MAX_EXTRA_TOKENS,
        suppressed_token_ids: Sequence[int] = (),
        fixed_shapes: bool = BACKEND == "jax",
    ) -> SearchResult:
        """Beam search. One beam is greedy search.

        Args:
            encoder_token_ids: (batch, source length).
            num_beams: The number of beams.
            length_penalty: Scores are log-probability / ((5 + tokens) / 6) ^ length_penalty.
            max_extra_tokens: How much longer than its source a translation may be.
            suppressed_token_ids: Tokens never to produce, beside padding and the start token.
            fixed_shapes: Keep every shape constant, which is slower on a CPU but what XLA needs.

        Returns:
            `token_ids` (batch, num_beams, length), best first, and `scores` (batch, num_beams).
        """
        check_at_least(1, max_extra_tokens=max_extra_tokens)
        barred = (PAD_ID, START_ID, *suppressed_token_ids)
        rules = BeamRules(num_beams, length_penalty, END_ID, 1, True, barred)
        source_ids = _token_ids("encoder_token_ids", encoder_token_ids)
        return search_translations(self, source_ids, rules, max_extra_tokens, fixed_shapes)

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        label_smoothing: float | None = None,
        consistency_weight: float | None = None,
        accumulation_steps: int = 1,
        **kwargs: Any,
    ) -> None:
        """Keras's `compile`, where whatever is left out follows the preset's recipe.

        A recipe's cool-down and late consistency loss are left to `train`, which knows the run.

        Args:
            optimizer: Any Keras optimizer; by default Adam with a `TransformerSchedule`.
            loss: Leave it out for the fast built-in loss, which the next three arguments set.
                A loss of your own gets logits, padding included.
            label_smoothing: The share of each target that is spread over the vocabulary.
            consistency_weight: Above 0, each batch runs twice with different dropout, and the
                divergence between the two predictions is added to the loss with this weight.
            accumulation_steps: Work through each batch in so many parts, to save memory.
        """
        recipe = preset_named(self.recipe).recipe
        self._compile_with_recipe(
            recipe.optimizer(self.hidden_dim) if optimizer is None else optimizer,
            loss,
            recipe.label_smoothing if label_smoothing is None else label_smoothing,
            recipe.consistency_weight_at(0) if consistency_weight is None else consistency_weight,
            accumulation_steps,
            **kwargs,
        )

    def get_config(self) -> dict[str, Any]:
        return keras.Layer.get_config(self) | arguments_of(self, Transformer)

    def _final_states(self, inputs: Any, training: bool | None, found: Any = None) -> Tensor:
        if not isinstance(inputs, Mapping) or not all(name in inputs for name in _INPUT_NAMES):
            came = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise InputError(f"`inputs` must be a dictionary with {_INPUT_NAMES}, but is {came}.")
        source_ids, target_ids = (_token_ids(name, inputs[name]) for name in _INPUT_NAMES)
        memory = self._encode(source_ids, training, found)
        return self._decode(target_ids, memory, ops.not_equal(source_ids, PAD_ID), training, found)

    def _encode(self, token_ids: Tensor, training: bool | None, found: Any = None) -> Tensor:
        x = self._embed(token_ids, self.encoder_positions, training=training)
        mask = ops.not_equal(token_ids, PAD_ID)
        for layer in self.encoder_layers:
            x = layer(x, mask, return_attention_scores=bool(found), training=training)
            if found:
                x, weights = x
                found["encoder"].append(weights)
        return self.encoder_norm.call(x, training) if self.normalize_first else x

    def _decode(
        self,
        token_ids: Tensor,
        memory: Tensor,
        memory_mask: Tensor,
        training: Any,
        found: Any = None,
    ) -> Tensor:
        x = self._embed(token_ids, self.decoder_positions, training=training)
        masks = (ops.not_equal(token_ids, PAD_ID), memory_mask)
        for layer in self.decoder_layers:
            x = layer(x, memory, *masks, return_attention_scores=bool(found), training=training)
            if found:
                x, weights = x
                found["decoder"].append(weights["self_attention"])
                found["cross"].append(weights["cross_attention"])
        return self.decoder_norm.call(x, training) if self.normalize_first else x

    def _embed(
        self, token_ids: Tensor, positions: Any, start: Any = 0, training: Any = None
    ) -> Tensor:
        x = look_up(self.token_embedding, token_ids) * math.sqrt(self.hidden_dim)
        x = x if positions is None else positions.call(x, start)
        return self.embedding_dropout.call(x, training)


def _token_ids(name: str, token_ids: Tensor) -> Tensor:
    token_ids = ops.cast(ops.convert_to_tensor(token_ids), "int32")
    if len(token_ids.shape) != 2:
        raise InputError(f"`{name}` must have shape (batch, length), but has {token_ids.shape}.")
    return token_ids
