"""One layer of the encoder: the left half of the paper's Figure 1."""

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import register, sequence_width
from keras_transformer.layers.block import Block
from keras_transformer.layers.masks import padding_mask_of


@register
class EncoderLayer(Block):
    """Self-attention, then a feed-forward network: (batch, length, width) in and out.

    Args:
        intermediate_dim: The inner width of the feed-forward network.
        num_heads: The number of attention heads.
        dropout: The dropout rate of each sublayer's output. It leaves attention weights alone.
        key_dim: The size of a head's queries and keys; width / heads by default.
        value_dim: The size of a head's values; width / heads by default.
        attention_dropout: The dropout rate of the attention weights.
        activation_dropout: The dropout rate inside the feed-forward network.
        activation: A Keras activation, or its name.
        layer_norm_epsilon: Added to the variance in layer normalisation.
        normalize_first: Pre-norm. A stack of such layers needs one more norm at its end.
        use_xla: Compile the attention core with XLA. TF Serving cannot run the result.
        positions: None, "rotary" or "alibi", for self-attention.
        attention_block_size: Attend in tiles of this size, with memory linear in the length.
        attention_window: Self-attention reaches only keys fewer than this many positions away.

    >>> tuple(kt.EncoderLayer(intermediate_dim=64, num_heads=4)(np.ones((2, 5, 16))).shape)
    (2, 5, 16)
    """

    def build(self, inputs_shape: Shape) -> None:
        self._build_self_attention(sequence_width("inputs", inputs_shape))
        self._build_feed_forward()

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        return_attention_scores: bool = False,
        training: bool | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Applies the layer.

        Args:
            inputs: (batch, length, width).
            padding_mask: (batch, length), True at real tokens.
            attention_mask: ([batch, [heads,]] length, length), True = attend.
            return_attention_scores: Also return the (batch, heads, length, length) weights.
            training: Whether dropout applies.
            mask: Filled by Keras with the mask of `inputs`, if they are the only tensor.
            inputs_mask: Filled by Keras otherwise.
        """
        sequence_width("inputs", inputs.shape, self._width)
        real = padding_mask_of(
            inputs, padding_mask=padding_mask, mask=mask, inputs_mask=inputs_mask
        )
        x, weights = self._apply_attention(
            self.self_attention,
            self.self_attention_residual,
            inputs,
            memory=None,
            value_mask=real,
            attention_mask=attention_mask,
            return_attention_scores=return_attention_scores,
            training=training,
        )
        x = self._apply_feed_forward(x, training)
        return (x, weights) if return_attention_scores else x
