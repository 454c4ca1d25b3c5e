"""The encoder alone, as in BERT."""

from collections.abc import Sequence
from typing import Any, Unpack

import keras

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import InputError, check_at_least
from keras_transformer.layers.activations import Activation
from keras_transformer.layers.attention.method import AttentionMethod
from keras_transformer.layers.base import KerasOptions, register
from keras_transformer.layers.encoder_layer import EncoderLayer, rows_at
from keras_transformer.layers.residual import new_dropout
from keras_transformer.layers.rotary_scaling import RotaryScaling
from keras_transformer.layers.sublayers import built
from keras_transformer.models.embeddings import StackInput, TokenEmbedder, named_inputs, read_tokens
from keras_transformer.models.stack import Embedder, Encoder, Record
from keras_transformer.models.stack_model import StackModel, id_specs


@register
class EncoderModel(StackModel):
    """From (batch, length) ids to (batch, length, hidden_dim) states, for a head of your own.

    Call it with the ids, or with a dictionary of "token_ids" and any of "padding_mask" (True at
    real tokens), "segment_ids", and "position_ids", in which each 0 starts a packed sequence.

    >>> model = kt.EncoderModel(100, num_layers=2, hidden_dim=32, intermediate_dim=64)
    >>> tuple(model(np.array([[5, 6, 0]])).shape)
    (1, 3, 32)
    """

    has_token_targets = True
    num_segments: int
    add_bucketed_positions: bool

    def __init__(
        self,
        vocabulary_size: int,
        *,
        num_segments: int = 2,
        add_bucketed_positions: bool = False,
        skip_first_norm: bool = False,
        num_layers: int = 6,
        num_heads: int = 8,
        hidden_dim: int = 512,
        intermediate_dim: int = 2048,
        dropout: float = 0.1,
        positions: str | None = "sinusoidal",
        max_length: int = 1088,
        num_buckets: int = 32,
        max_bucket_distance: int = 128,
        scale_embeddings: bool = True,
        normalize_embeddings: bool = False,
        pad_token_id: int | None = 0,
        key_dim: int | None = None,
        value_dim: int | None = None,
        num_key_value_heads: int | None = None,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        activation: Activation = "relu",
        gated: bool = False,
        use_bias: bool = True,
        use_qkv_bias: bool = False,
        norm: str = "layer",
        layer_norm_epsilon: float = 1e-5,
        normalize_first: bool = False,
        normalize_heads: bool = False,
        rotary_base: float | Sequence[float] = 10000,
        rotary_pairing: str = "halves",
        rotary_scaling: RotaryScaling | None = None,
        use_xla: bool = False,
        attention_block_size: int | None = None,
        attention_window: int | Sequence[int | None] | None = None,
        attention_method: AttentionMethod | None = None,
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        """Makes the model and its weights. `Transformer` explains the other arguments.

        Args:
            vocabulary_size: The number of tokens.
            num_segments: How many segments have an embedding. Tokens are in segment 0 by default.
                With 0, "segment_ids" have no effect.
            add_bucketed_positions: Use bucketed positions beside the other kind, as MPNet does.
            skip_first_norm: Leave out the first layer's first norm, as ModernBERT does, where the
                norm of the embeddings comes just before it.
        """
        super().__init__(**kwargs)
        self._keep_arguments(locals())
        check_at_least(0, num_segments=num_segments)
        if add_bucketed_positions and positions == "bucketed":
            raise InputError("`add_bucketed_positions` needs `positions` of another kind.")
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        norms_embeddings, norms_output = self.normalize_embeddings, self.normalize_first
        embedder = self._build_embedder()
        self.encoder_positions = self._new_positions("encoder_positions", causal=False)
        self.encoder_position_bias = None
        if self.add_bucketed_positions:
            self.encoder_position_bias = self._new_position_bias("encoder_position_bias", False)
        self.encoder_embedding_norm = self._new_norm("encoder_embedding_norm", norms_embeddings)
        self.encoder_layers = self._new_layers(EncoderLayer, "encoder", self.num_layers)
        self.encoder_norm = self._new_norm("encoder_norm", norms_output)
        self.embedding_dropout = new_dropout(self, self.dropout, self._sequence_shape)

        self.encoder_stack = Encoder(
            embedder,
            self.encoder_positions,
            self.encoder_embedding_norm,
            self.embedding_dropout,
            self.encoder_layers,
            self.encoder_norm,
            self.encoder_position_bias,
        )

    def _build_embedder(self) -> Embedder:
        """A model of other inputs than ids, such as patches, replaces this and `_tokens`."""
        self.token_embedding = self._new_token_embedding()
        if not self.num_segments:
            return TokenEmbedder(self.token_embedding, self._embedding_scale)
        segments = keras.layers.Embedding(
            self.num_segments, self.hidden_dim, dtype=self.dtype_policy, name="segment_embedding"
        )
        self.segment_embedding = built(self, segments, (None, None))
        return TokenEmbedder(self.token_embedding, self._embedding_scale, self.segment_embedding)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self.encoder_stack(self._tokens(inputs), training)

    def states_at(self, inputs: Any, places: Tensor, training: bool | None = None) -> Tensor:
        """The (batch, n, hidden_dim) states of the int32 (batch, n) columns `places`.

        They are those of a call, but the last layer computes no other rows.
        """
        # A subclass's `call` or a regularizer sees them all.
        if type(self.encoder_layers[-1]) is not EncoderLayer or not self._treats_rows_apart():
            return rows_at(self(inputs, training=training), places)
        return self.encoder_stack.at(places, self._tokens(inputs), training)

    def hidden_states(self, inputs: Any) -> list[Tensor]:
        """The embeddings, then each layer's output: 1 + num_layers of (batch, length, hidden_dim).

        As in Transformers, the last has passed any final norm, so it is what the stack gives.
        """
        self.encoder_stack(self._tokens(inputs), None, record := Record())
        return record.states

    def attention_scores(self, inputs: Any) -> dict[str, Tensor]:
        """(batch, layers, heads, queries, keys) weights under "encoder"."""
        if self.attention_method:
            self.attention_method.require("return_attention_scores")
        self.encoder_stack(self._tokens(inputs), None, record := Record(has_scores=True))
        return {"encoder": record.stacked_scores()}

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        """Keras's mask of the states, so that a pooling layer after them skips the padding."""
        return self._tokens(inputs).mask

    def _input_mask(self, inputs: Any) -> Tensor | None:
        return self.compute_mask(inputs)

    def _signatures(self) -> dict[str, Any]:
        return super()._signatures() | {"serve_with_segments": id_specs("token_ids", "segment_ids")}

    def _tokens(self, inputs: Any) -> StackInput:
        optional = ("padding_mask", "segment_ids", "position_ids")
        inputs = named_inputs(inputs, self.input_names, optional)
        return read_tokens(inputs, "", self.vocabulary_size, self.pad_token_id)
