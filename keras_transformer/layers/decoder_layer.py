"""One layer of the decoder: the right half of the paper's Figure 1."""

from typing import Any

from keras_transformer.backend import Shape, Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.base import register, sequence_width
from keras_transformer.layers.block import Block
from keras_transformer.layers.cache import KeyValueCache
from keras_transformer.layers.masks import attention_mask_of, padding_mask_of


@register
class DecoderLayer(Block):
    """Causal self-attention, attention over an encoder's output, then a feed-forward network.

    Built without an `encoder_sequence`, it has no cross-attention and is a GPT block.
    The arguments are those of `EncoderLayer`.

    >>> target, source = np.ones((2, 4, 16)), np.ones((2, 7, 16))
    >>> tuple(kt.DecoderLayer(intermediate_dim=64, num_heads=4)(target, source).shape)
    (2, 4, 16)
    """

    def build(
        self, decoder_sequence_shape: Shape, encoder_sequence_shape: Shape | None = None
    ) -> None:
        self._build_self_attention(sequence_width("decoder_sequence", decoder_sequence_shape))
        self._encoder_width = None
        if encoder_sequence_shape is not None:
            self._encoder_width = sequence_width("encoder_sequence", encoder_sequence_shape)
            self.cross_attention = self._attention("cross_attention", encoder_sequence_shape)
            self.cross_attention_residual = self._residual("cross_attention_residual")
        self._build_feed_forward()

    def call(
        self,
        decoder_sequence: Tensor,
        encoder_sequence: Tensor | None = None,
        decoder_padding_mask: Tensor | None = None,
        encoder_padding_mask: Tensor | None = None,
        *,
        decoder_attention_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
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
            return_attention_scores: Also return a dictionary of (batch, heads, queries, keys)
                weights, under "self_attention" and "cross_attention".
            training: Whether dropout applies.
            mask: Like the two after it, filled by Keras with the masks attached to the inputs.
        """
        x, memory, heads = decoder_sequence, encoder_sequence, self.num_heads
        sequence_width("decoder_sequence", x.shape, self._width)
        self._check_encoder_sequence(memory)
        options = {"return_attention_scores": return_attention_scores, "training": training}
        weights = {}

        x, weights["self_attention"] = self._apply_attention(
            self.self_attention,
            self.self_attention_residual,
            x,
            memory=None,
            value_mask=padding_mask_of(
                x, decoder_padding_mask=decoder_padding_mask, mask=mask, own=decoder_sequence_mask
            ),
            attention_mask=attention_mask_of(
                "decoder_attention_mask", decoder_attention_mask, x, x.shape[1], heads
            ),
            use_causal_mask=True,
            **options,
        )
        if memory is not None:
            x, weights["cross_attention"] = self._apply_attention(
                self.cross_attention,
                self.cross_attention_residual,
                x,
                memory,
                value_mask=padding_mask_of(
                    memory, encoder_padding_mask=encoder_padding_mask, own=encoder_sequence_mask
                ),
                attention_mask=attention_mask_of(
                    "encoder_attention_mask", encoder_attention_mask, x, memory.shape[1], heads
                ),
                **options,
            )
        x = self._apply_feed_forward(x, training)
        return (x, weights) if return_attention_scores else x

    def init_cache(
        self, batch_size: Any, max_length: Any = None, encoder_sequence: Tensor | None = None
    ) -> dict[str, KeyValueCache]:
        """An empty cache for `call_with_cache`, with room for `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        The keys and values of `encoder_sequence` are computed here, once.
        """
        if not self.built:
            raise InputError("`init_cache` needs the weights: call or build the layer first.")
        self._check_encoder_sequence(encoder_sequence)
        cache = {"self_attention": self.self_attention.init_cache(batch_size, max_length)}
        if encoder_sequence is not None:
            cache["cross_attention"] = self.cross_attention._memorize(encoder_sequence)
        return cache

    def call_with_cache(
        self,
        decoder_sequence: Tensor,
        cache: dict[str, Any],
        index: Any,
        *,
        encoder_padding_mask: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        _num_beams: int = 1,
    ) -> tuple[Tensor, dict[str, KeyValueCache]]:
        """What `call` gives for (batch, new tokens, width) from position `index`, and the cache.

        `decoder_attention_mask` is (batch, new tokens or 1, cache slots).
        """
        x = self._as_compute_dtype(decoder_sequence)
        residual = self.self_attention_residual
        update, own_cache = self.self_attention.call_with_cache(
            residual.enter(x),
            cache["self_attention"],
            index,
            attention_mask=decoder_attention_mask,
            _num_beams=_num_beams,
        )
        x = residual.leave(x, update)
        if "cross_attention" in cache:
            residual = self.cross_attention_residual
            update = self.cross_attention._attend_to_memory(
                residual.enter(x), cache["cross_attention"], encoder_padding_mask
            )
            x = residual.leave(x, update)
        return self._apply_feed_forward(x, training=False), cache | {"self_attention": own_cache}

    def _check_encoder_sequence(self, encoder_sequence: Tensor | None) -> None:
        if encoder_sequence is None and self._encoder_width:
            raise InputError("`encoder_sequence` is None, but this layer was built with one.")
        if encoder_sequence is not None:
            if not self._encoder_width:
                raise InputError(
                    "`encoder_sequence` must be None: this layer was built without one."
                )
            sequence_width("encoder_sequence", encoder_sequence.shape, self._encoder_width)
