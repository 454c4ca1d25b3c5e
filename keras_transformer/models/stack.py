"""One side of the paper's Figure 1: embeddings, positions, N layers, and any final norm."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.layers.decoder_layer import DecoderLayer
from keras_transformer.layers.learned_positional_encoding import check_positions
from keras_transformer.layers.projection import look_up
from keras_transformer.layers.relative_positions import positions_of
from keras_transformer.models.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class Stack:
    """A plain helper. The layers are the model's, whose attribute names key the stored weights."""

    token_embedding: keras.layers.Embedding
    embedding_scale: float
    segment_embedding: keras.layers.Embedding | None
    positions: keras.Layer | None
    embedding_norm: keras.Layer | None
    dropout: keras.Layer
    position_bias: keras.Layer | None
    layers: list[keras.Layer]
    norm: keras.Layer | None
    max_length: int | None  # Of learned positions

    def __call__(
        self,
        tokens: Tokens,
        training: bool | None,
        memory: Tensor | None = None,
        source: Tokens | None = None,
        *,
        return_scores: bool = False,
    ) -> tuple[Tensor, list[Any]]:
        """The (batch, length, width) states, and each layer's attention weights on request."""
        length = tokens.ids.shape[1]
        if self.max_length and isinstance(length, int) and not tokens.has_gaps:
            check_positions(length, self.max_length, "inputs")  # XLA could not say so later.
        x = self._embed(tokens.ids, tokens.positions, tokens.segments, training)
        # Exact attention depends on distances alone, so it can count columns.
        relative = tokens.positions if tokens.has_gaps or self.layers[0].attention_method else None
        options = {"position_ids": relative, "training": training}
        if self.position_bias is not None:
            places = _places(tokens, x)
            options["attention_bias"] = self.position_bias(places, places)
        if return_scores:
            options["return_attention_scores"] = True
        own = tokens.sharing_a_sequence(tokens)

        def apply(layer: keras.Layer, x: Tensor, _: int) -> tuple[Tensor, Any]:
            if isinstance(layer, DecoderLayer):
                result = layer(
                    *(x, memory, tokens.mask, source.mask if source else None),
                    decoder_attention_mask=own,
                    encoder_attention_mask=tokens.sharing_a_sequence(source) if source else None,
                    **options,
                )
            else:
                result = layer(x, tokens.mask, own, **options)
            return result if return_scores else (result, None)

        return self._through_layers(x, apply, training)

    def init_caches(self, batch_size: Any, max_length: Any, memory: Tensor | None) -> list[dict]:
        return [layer.init_cache(batch_size, max_length, memory) for layer in self.layers]

    def step(
        self,
        token_ids: Tensor,
        caches: list[dict],
        slot: Any,
        visible: Tensor,
        positions: tuple[Tensor, Tensor],
        source_mask: Tensor | None,
    ) -> tuple[Tensor, list[dict]]:
        """The states of (batch, n) new tokens, and the caches with them in from `slot`.

        `visible` is (batch, n or 1, slots), and `positions` are the new tokens' and the slots'.
        """
        bias = None if self.position_bias is None else self.position_bias.call(*positions)

        def apply(layer: keras.Layer, x: Tensor, depth: int) -> tuple[Tensor, dict]:
            return layer.call_with_cache(
                x,
                caches[depth],
                slot,
                encoder_padding_mask=source_mask,
                decoder_attention_mask=visible,
                attention_bias=bias,
                position_ids=positions[0],
                key_position_ids=positions[1],
            )

        return self._through_layers(self._embed(token_ids, positions[0], None, False), apply, False)

    def _embed(self, ids: Tensor, positions: Tensor, segments: Tensor, training: Any) -> Tensor:
        x = look_up(self.token_embedding, ids) * self.embedding_scale
        if self.segment_embedding is not None:
            segments = ops.zeros_like(ids) if segments is None else segments
            x = x + look_up(self.segment_embedding, segments)
        if self.positions is not None:
            x = self.positions(x, position_ids=positions)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x, training=training)
        return self.dropout(x, training=training)

    def _through_layers(
        self, x: Tensor, apply: Callable[[Any, Tensor, int], tuple[Tensor, Any]], training: Any
    ) -> tuple[Tensor, list[Any]]:
        by_products = []
        for depth, layer in enumerate(self.layers):
            x, by_product = apply(layer, x, depth)
            by_products.append(by_product)
        return x if self.norm is None else self.norm(x, training=training), by_products


def _places(tokens: Tokens, x: Tensor) -> Tensor:
    """Positions that give the right distances: one row for the whole batch, where that will do."""
    if tokens.has_gaps:
        return tokens.positions
    if keras.backend.is_keras_tensor(x):  # Its length may be unknown.
        return ops.cumsum(ops.ones_like(tokens.ids), axis=1)
    return positions_of(x, None)
