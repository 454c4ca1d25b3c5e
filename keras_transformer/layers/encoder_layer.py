"""One layer of the encoder, the left half of the paper's Figure 1:

x = norm(x + attention(x, x))
x = norm(x + feed_forward(x))
"""

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import register, sequence_width
from keras_transformer.layers.block import Block, attending
from keras_transformer.layers.masks import padding_mask_of


@register
class EncoderLayer(Block):
    """Self-attention, then a feed-forward network: (batch, length, width) in and out.

    >>> tuple(kt.EncoderLayer(intermediate_dim=64, num_heads=4)(np.ones((2, 5, 16))).shape)
    (2, 5, 16)
    """

    def build(self, inputs_shape: Shape) -> None:
        self._build_sublayers(sequence_width("inputs", inputs_shape))

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        attention_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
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
            attention_bias: The same shape, added to the attention scores.
            position_ids: (batch, length), for rotary and ALiBi positions; by default 0, 1, 2, ...
            return_attention_scores: Also return the (batch, heads, length, length) weights.
            training: Whether dropout applies.
            mask: Filled by Keras with the mask of `inputs`, if they are the only tensor.
            inputs_mask: Filled by Keras otherwise.
        """
        sequence_width("inputs", inputs.shape, self._width)
        attend = attending(
            self.self_attention,
            memory=None,
            value_mask=padding_mask_of(
                inputs, padding_mask=padding_mask, mask=mask, inputs_mask=inputs_mask
            ),
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            position_ids=position_ids,
            return_attention_scores=return_attention_scores,
            training=training,
        )
        x, weights = self.self_attention_residual.around(attend, inputs, training)
        x = self._apply_feed_forward(x, training)
        return (x, weights) if return_attention_scores else x
