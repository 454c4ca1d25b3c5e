"""One layer of the encoder, the left half of the paper's Figure 1:

x = norm(x + attention(x, x))
x = norm(x + feed_forward(x))
"""

from typing import Any

from keras_transformer.backend.basics import Shape, Tensor
from keras_transformer.backend.tensors import take_per_row
from keras_transformer.errors import InputError
from keras_transformer.layers.base import register
from keras_transformer.layers.block import Block
from keras_transformer.layers.masks import padding_mask_of, sequence_width
from keras_transformer.layers.multi_head_attention import with_weights
from keras_transformer.layers.relative_positions import Rotation


@register
class EncoderLayer(Block):
    """Self-attention, then a feed-forward network: (batch, length, width) in and out.

    >>> tuple(kt.EncoderLayer(intermediate_dim=64, num_heads=4)(np.ones((2, 5, 16))).shape)
    (2, 5, 16)
    """

    def build(self, inputs_shape: Shape) -> None:
        self._width = width = sequence_width("inputs", inputs_shape)
        self.self_attention = self._new_attention(width)
        self.self_attention_residual = self._new_residual(width, "self_attention_residual")
        self.feed_forward = self._new_feed_forward(width)
        self.feed_forward_residual = self._new_residual(width, "feed_forward_residual")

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
        rotation: Rotation | None = None,
        places: Tensor | None = None,
    ) -> Any:
        """Applies the layer.

        Args:
            inputs: (batch, length, width).
            padding_mask: (batch, length), True at real tokens.
            attention_mask: ([batch, [heads,]] length, length), True = attend.
            attention_bias: The same shape, added to the attention scores.
            position_ids: (batch, length), for rotary and ALiBi positions; by default 0, 1, 2, ...
            return_attention_scores: Also return the (batch, heads, length, length) weights.
            training: Whether dropout applies.
            mask: Like `inputs_mask`, filled in by Keras with the mask attached to `inputs`.
            rotation: Filled in by the models, which compute rotary angles once for all layers.
            places: Filled in by a model that reads only these (batch, n) columns. The outputs,
                `attention_mask` and `attention_bias` then have n rows.
        """
        x = inputs
        sequence_width("inputs", x.shape, self._width)
        if places is not None and self.attention_method:
            raise InputError("An `attention_method` computes every row, so it takes no `places`.")
        over_itself: dict[str, Any] = {
            "value_mask": padding_mask_of(x, padding_mask=padding_mask, mask=mask, own=inputs_mask),
            "attention_mask": attention_mask,
            "attention_bias": attention_bias,
            "position_ids": position_ids,
            "rotation": rotation,
            "query_places": places,
            "return_attention_scores": return_attention_scores,
            "training": training,
        }

        h = self.self_attention_residual.pre_norm(x, training)
        h, weights = with_weights(self.self_attention.call(rows_at(h, places), h, **over_itself))
        x = self.self_attention_residual.add_and_norm(rows_at(x, places), h, training)

        h = self.feed_forward_residual.pre_norm(x, training)
        h = self.feed_forward.call(h, training)
        x = self.feed_forward_residual.add_and_norm(x, h, training)
        return (x, weights) if return_attention_scores else x


def rows_at(sequence: Tensor, places: Tensor | None) -> Tensor:
    """The (batch, n) `places` of (batch, length, ...), or without any the whole sequence."""
    return sequence if places is None else take_per_row(sequence, places)
