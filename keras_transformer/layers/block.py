"""The arguments and sublayers that encoder and decoder layers have in common."""

from typing import Any

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import SequenceLayer
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.multi_head_attention import MultiHeadAttention
from keras_transformer.layers.norms import norm_for
from keras_transformer.layers.options import LayerOptions, options_for
from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS
from keras_transformer.layers.residual import Residual, Sublayer
from keras_transformer_runtime.errors import InputError, check_at_least, check_choice, check_number
from keras_transformer_runtime.options import pop_group, takes

# Post-norm renormalises after each sublayer, so n of them, each as large as its input, leave that
# input 2^-n of the variance. At this gain it keeps 1.01^-n: over half, up to 69 sublayers.
POST_NORM_GAIN = 0.1


class Block(SequenceLayer):
    """Base of `EncoderLayer` and `DecoderLayer`.

    Sublayers are run by `call`, not `__call__`: Keras would hand them the masks attached to
    their inputs, and a padded position's output would depend on how its mask was passed.
    """

    @takes(LayerOptions)
    def __init__(
        self,
        intermediate_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
        positions: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Makes a layer, whose width is that of its first input.

        Args:
            intermediate_dim: The inner width of the feed-forward network.
            num_heads: The number of attention heads.
            dropout: The dropout rate of each sublayer's output. It leaves attention weights alone.
            positions: None, "rotary" or "alibi", for self-attention.
        """
        options = pop_group(LayerOptions, kwargs)
        super().__init__(**kwargs)
        check_at_least(1, intermediate_dim=intermediate_dim, num_heads=num_heads)
        check_number(0, below=1, dropout=dropout)
        check_choice("positions", positions, (None, *RELATIVE_POSITIONS))
        self.intermediate_dim = intermediate_dim
        self.num_heads = num_heads
        self.dropout = dropout
        self.positions = positions
        for name, value in vars(options).items():
            setattr(self, name, value)

    def _build_sublayers(self, width: int, memory_width: int | None = None) -> None:
        self._width, self._memory_width = width, memory_width
        shape = (None, None, width)
        gain: dict[str, Any] = {"output_gain": 1.0 if self.normalize_first else POST_NORM_GAIN}
        attention: dict[str, Any] = (
            options_for(MultiHeadAttention, self) | gain | self._head_sizes()
        )
        attention |= {"num_heads": self.num_heads, "dropout": self.attention_dropout}

        own = MultiHeadAttention(**attention, positions=self.positions, name="self_attention")
        self._add_with_residual(own, shape, shape)
        if memory_width:
            attention |= {"attention_window": None, "attention_method": None}
            cross = MultiHeadAttention(**attention, name="cross_attention")
            self._add_with_residual(cross, shape, (None, None, memory_width))
        options = options_for(FeedForward, self) | gain
        feed_forward = FeedForward(self.intermediate_dim, **options, name="feed_forward")
        self._add_with_residual(feed_forward, shape)

    def _add_with_residual(self, sublayer: SequenceLayer, *shapes: Shape) -> None:
        self._add(sublayer.name, sublayer, *shapes)
        name = f"{sublayer.name}_residual"
        options = (self.dropout, norm_for(self, "norm"), self.normalize_first)
        self._add(name, Residual(*options, dtype=self.dtype_policy, name=name), shapes[0])

    def _head_sizes(self) -> dict[str, int]:
        """Each defaults to an equal share of the width, where there is one."""
        share, rest = divmod(self._width, self.num_heads)
        if rest and self.key_dim is None:
            raise InputError(
                f"`num_heads` must divide the width, but {self.num_heads} heads do not divide "
                f"{self._width}. Change one of them, or set `key_dim`."
            )
        default = self.key_dim if rest else share
        return {"key_dim": self.key_dim or default, "value_dim": self.value_dim or default}

    def _apply_feed_forward(self, x: Tensor, training: bool | None) -> Tensor:
        def feed_forward(x: Tensor) -> tuple[Tensor, None]:
            return self.feed_forward.call(x, training), None

        return self.feed_forward_residual.around(feed_forward, x, training)[0]


def attending(attention: MultiHeadAttention, memory: Tensor | None, **options: Any) -> Sublayer:
    """Attention over `memory`, or else over its own input. Its by-product is any weights."""

    def sublayer(x: Tensor) -> tuple[Tensor, Tensor | None]:
        result = attention.call(x, x if memory is None else memory, **options)
        return result if options["return_attention_scores"] else (result, None)

    return sublayer
