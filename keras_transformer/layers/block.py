"""The options and sublayers that encoder and decoder layers have in common."""

from typing import Any

import keras

from keras_transformer.backend import Shape, Tensor
from keras_transformer.errors import (
    InputError,
    check_at_least,
    check_choice,
    check_number,
    check_positive,
)
from keras_transformer.layers.base import SequenceLayer, arguments_of
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.multi_head_attention import MultiHeadAttention
from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS
from keras_transformer.layers.residual import Residual


class Block(SequenceLayer):
    """Base of `EncoderLayer`, whose docstring explains the arguments, and of `DecoderLayer`.

    Sublayers are run by `call`, not `__call__`: Keras would hand them the masks attached to
    their inputs, and a padded position's output would depend on how its mask was passed.
    """

    def __init__(
        self,
        intermediate_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
        key_dim: int | None = None,
        value_dim: int | None = None,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        activation: Any = "relu",
        layer_norm_epsilon: float = 1e-5,
        normalize_first: bool = False,
        use_xla: bool = False,
        positions: str | None = None,
        attention_block_size: int | None = None,
        attention_window: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(1, intermediate_dim=intermediate_dim, num_heads=num_heads)
        check_at_least(1, key_dim=key_dim, attention_block_size=attention_block_size)
        check_at_least(1, value_dim=value_dim, attention_window=attention_window)
        check_number(0, below=1, dropout=dropout, attention_dropout=attention_dropout)
        check_number(0, below=1, activation_dropout=activation_dropout)
        check_positive(layer_norm_epsilon=layer_norm_epsilon)
        check_choice("positions", positions, (None, *RELATIVE_POSITIONS))
        self.intermediate_dim = intermediate_dim
        self.num_heads = num_heads
        self.dropout = dropout
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.attention_dropout = attention_dropout
        self.activation_dropout = activation_dropout
        self.activation = keras.activations.get(activation)
        self.layer_norm_epsilon = layer_norm_epsilon
        self.normalize_first = normalize_first
        self.use_xla = use_xla
        self.positions = positions
        self.attention_block_size = attention_block_size
        self.attention_window = attention_window

    def _build_self_attention(self, width: int) -> None:
        self._width = width
        self.self_attention = self._attention(
            "self_attention",
            (None, None, width),
            positions=self.positions,
            attention_window=self.attention_window,
        )
        self.self_attention_residual = self._residual("self_attention_residual")

    def _build_feed_forward(self) -> None:
        self.feed_forward = FeedForward(
            self.intermediate_dim,
            activation=self.activation,
            activation_dropout=self.activation_dropout,
            dtype=self.dtype_policy,
            name="feed_forward",
        )
        self.feed_forward.build((None, None, self._width))
        self.feed_forward_residual = self._residual("feed_forward_residual")

    def _attention(self, name: str, memory_shape: Shape, **options: Any) -> MultiHeadAttention:
        key_dim, value_dim = head_sizes(self._width, self.num_heads, self.key_dim, self.value_dim)
        attention = MultiHeadAttention(
            self.num_heads,
            key_dim,
            value_dim,
            self.attention_dropout,
            use_xla=self.use_xla,
            attention_block_size=self.attention_block_size,
            dtype=self.dtype_policy,
            name=name,
            **options,
        )
        attention.build((None, None, self._width), memory_shape)
        return attention

    def _residual(self, name: str) -> Residual:
        options = (self.dropout, self.layer_norm_epsilon, self.normalize_first)
        residual = Residual(*options, dtype=self.dtype_policy, name=name)
        residual.build((None, None, self._width))
        return residual

    @staticmethod
    def _apply_attention(
        attention: MultiHeadAttention,
        residual: Residual,
        inputs: Tensor,
        memory: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """An attention sublayer over `memory`, or over `inputs`: its outputs and any weights."""
        query = residual.enter(inputs, options["training"])
        result = attention.call(query, query if memory is None else memory, **options)
        update, weights = result if options["return_attention_scores"] else (result, None)
        return residual.leave(inputs, update, options["training"]), weights

    def _apply_feed_forward(self, inputs: Tensor, training: bool | None) -> Tensor:
        residual = self.feed_forward_residual
        update = self.feed_forward.call(residual.enter(inputs, training), training)
        return residual.leave(inputs, update, training)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, Block)


def head_sizes(
    width: int, num_heads: int, key_dim: int | None, value_dim: int | None
) -> tuple[int, int]:
    """Key and value size. Each defaults to an equal share of the width, where there is one."""
    if width % num_heads == 0:
        return key_dim or width // num_heads, value_dim or width // num_heads
    if key_dim is None:
        raise InputError(
            f"`num_heads` must divide the width, but {num_heads} heads do not divide {width}. "
            "Change one of them, or set `key_dim`."
        )
    return key_dim, value_dim or key_dim
