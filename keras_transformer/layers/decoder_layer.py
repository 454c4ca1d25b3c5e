"""One layer of the decoder, the right half of the paper's Figure 1:

x = norm(x + causal_attention(x, x))
x = norm(x + attention(x, encoder's output))
x = norm(x + feed_forward(x))
"""

from typing import Any

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.attention.cache import attend_to_memory, memorize
from keras_transformer.layers.base import register, sequence_width
from keras_transformer.layers.block import Block, attending
from keras_transformer.layers.masks import attention_mask_of, padding_mask_of
from keras_transformer.layers.residual import Sublayer
from keras_transformer_runtime.errors import InputError


@register
class DecoderLayer(Block):
    """Causal self-attention, attention over an encoder's output, then a feed-forward network.

    Built without an `encoder_sequence`, it has no cross-attention and is a GPT block.

    >>> target, source = np.ones((2, 4, 16)), np.ones((2, 7, 16))
    >>> tuple(kt.DecoderLayer(intermediate_dim=64, num_heads=4)(target, source).shape)
    (2, 4, 16)
    """

    def _decode(
        self, x: Tensor, attend_to_self: Sublayer, attend_to_source: Sublayer | None, training: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """The three equations. Attention also yields its weights or, in decoding, its cache."""
        found = {}
        x, found["self_attention"] = self.self_attention_residual.around(
            attend_to_self, x, training
        )
        if attend_to_source:
            residual = self.cross_attention_residual
            x, found["cross_attention"] = residual.around(attend_to_source, x, training)
        return self._apply_feed_forward(x, training), found

    def build(
        self, decoder_sequence_shape: Shape, encoder_sequence_shape: Shape | None = None
    ) -> None:
        width, memory_width = sequence_width("decoder_sequence", decoder_sequence_shape), None
        if encoder_sequence_shape is not None:
            memory_width = sequence_width("encoder_sequence", encoder_sequence_shape)
        self._build_sublayers(width, memory_width)

    def call(
        self,
        decoder_sequence: Tensor,
        encoder_sequence: Tensor | None = None,
        decoder_padding_mask: Tensor | None = None,
        encoder_padding_mask: Tensor | None = None,
        *,
        decoder_attention_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        mask: Tensor | None = None,
        decoder_sequence_mask: Tensor | None = None,
        encoder_sequence_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Applies the layer, and returns (batch, length, width).

        Args:
            decoder_sequence: (batch, length, width).
            encoder_sequence: (batch, source length, any width).
            decoder_padding_mask: (batch, length), True at real tokens.
            encoder_padding_mask: (batch, source length), True at real tokens.
            decoder_attention_mask: ([batch, [heads,]] length, length), beside the causal mask.
            encoder_attention_mask: ([batch, [heads,]] length, source length).
            attention_bias: ([batch, [heads,]] length, length), added to self-attention's scores.
            position_ids: (batch, length), for rotary and ALiBi positions; by default 0, 1, 2, ...
            return_attention_scores: Also return a dictionary of (batch, heads, queries, keys)
                weights, under "self_attention" and "cross_attention".
            training: Whether dropout applies.
            mask: Like the two after it, filled by Keras with the masks attached to the inputs.
        """
        x, memory, heads = decoder_sequence, encoder_sequence, self.num_heads
        sequence_width("decoder_sequence", x.shape, self._width)
        self._check_encoder_sequence(memory)
        options = {"return_attention_scores": return_attention_scores, "training": training}
        attend_to_self = attending(
            self.self_attention,
            memory=None,
            value_mask=padding_mask_of(
                x, decoder_padding_mask=decoder_padding_mask, mask=mask, own=decoder_sequence_mask
            ),
            attention_mask=attention_mask_of(
                "decoder_attention_mask", decoder_attention_mask, x, x.shape[1], heads
            ),
            attention_bias=attention_bias,
            position_ids=position_ids,
            use_causal_mask=True,
            **options,
        )
        attend_to_source = None
        if memory is not None:
            attend_to_source = attending(
                self.cross_attention,
                memory,
                value_mask=padding_mask_of(
                    memory, encoder_padding_mask=encoder_padding_mask, own=encoder_sequence_mask
                ),
                attention_mask=attention_mask_of(
                    "encoder_attention_mask", encoder_attention_mask, x, memory.shape[1], heads
                ),
                **options,
            )
        x, weights = self._decode(x, attend_to_self, attend_to_source, training)
        return (x, weights) if return_attention_scores else x

    def init_cache(
        self, batch_size: Any, max_length: Any = None, encoder_sequence: Tensor | None = None
    ) -> dict[str, Any]:
        """An empty cache for `call_with_cache`, with room for `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        The keys and values of `encoder_sequence` are computed here, once.
        """
        if not self.built:
            raise InputError("`init_cache` needs the weights: call or build the layer first.")
        self._check_encoder_sequence(encoder_sequence)
        cache = {"self_attention": self.self_attention.init_cache(batch_size, max_length)}
        if encoder_sequence is not None:
            memory = self._as_compute_dtype(encoder_sequence)
            cache["cross_attention"] = memorize(self.cross_attention, memory)
        return cache

    def call_with_cache(
        self,
        decoder_sequence: Tensor,
        cache: dict[str, Any],
        index: Any,
        *,
        encoder_padding_mask: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
        key_position_ids: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """What `call` gives for (batch, new tokens, width) from slot `index`, and the cache.

        `MultiHeadAttention.call_with_cache` explains the last four arguments.
        """

        def attend_to_self(x: Tensor) -> tuple[Tensor, Any]:
            return self.self_attention.call_with_cache(
                x,
                cache["self_attention"],
                index,
                attention_mask=decoder_attention_mask,
                attention_bias=attention_bias,
                position_ids=position_ids,
                key_position_ids=key_position_ids,
            )

        def attend_to_source(x: Tensor) -> tuple[Tensor, Any]:
            memory = cache["cross_attention"]
            return attend_to_memory(self.cross_attention, x, memory, encoder_padding_mask), memory

        x = self._as_compute_dtype(decoder_sequence)
        return self._decode(
            x, attend_to_self, attend_to_source if self._memory_width else None, False
        )

    def _check_encoder_sequence(self, encoder_sequence: Tensor | None) -> None:
        if encoder_sequence is None and self._memory_width:
            raise InputError("`encoder_sequence` is None, but this layer was built with one.")
        if encoder_sequence is not None:
            if not self._memory_width:
                raise InputError(
                    "`encoder_sequence` must be None: this layer was built without one."
                )
            sequence_width("encoder_sequence", encoder_sequence.shape, self._memory_width)
