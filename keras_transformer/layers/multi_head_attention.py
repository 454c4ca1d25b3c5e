"""Multi-head attention, section 3.2.2 and Figure 2 of the paper:

MultiHead(Q, K, V) = Concat(head₁, ..., headₕ) Wᴼ, where headᵢ = Attention(Q Wᵢᑫ, K Wᵢᴷ, V Wᵢⱽ)
"""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend.basics import Index, Tensor
from keras_transformer.backend.tensors import indices, swap_heads, take_per_row
from keras_transformer.errors import InputError
from keras_transformer.layers.attention.attention import attend, attention_weights
from keras_transformer.layers.attention.cache import Memory, OpenCache
from keras_transformer.layers.attention.choice import run_method
from keras_transformer.layers.attention.dense import Dense
from keras_transformer.layers.attention.method import Context
from keras_transformer.layers.attention_base import AttentionBase, for_any_inputs
from keras_transformer.layers.base import register
from keras_transformer.layers.masks import (
    all_of,
    attention_bias_of,
    attention_mask_of,
    causal_mask,
    padding_mask_of,
    padding_masks,
)
from keras_transformer.layers.positional_encoding import positions_of
from keras_transformer.layers.projection import project
from keras_transformer.layers.relative_positions import Rotation, with_alibi


@register
class MultiHeadAttention(AttentionBase):
    """Attention in several heads, with the arguments, the call and the weights of Keras's layer.

    >>> query, value = np.ones((2, 4, 16)), np.ones((2, 7, 16))
    >>> tuple(kt.MultiHeadAttention(num_heads=2, key_dim=8)(query, value).shape)
    (2, 4, 16)
    """

    @for_any_inputs
    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        *,
        attention_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
        rotation: Rotation | None = None,
        cache: OpenCache | None = None,
        query_places: Tensor | None = None,
    ) -> Any:
        """From (batch, queries, width) `query` and (batch, keys, any width) `value` to the former.

        With `return_attention_scores` it also returns the (batch, heads, queries, keys) weights.
        `attention_bias` is shaped like `attention_mask`, and is added to the scores.
        `position_ids`, (batch, length), are the rotary or ALiBi positions of queries and keys
        alike. The models fill in `rotation`, and `call_with_cache` fills in `cache`. An encoder
        layer that reads only some rows fills in `query_places`, their (batch, queries) columns.
        """
        key = value if key is None else key
        keys = key.shape[1] if cache is None else cache.slots
        query_mask = padding_mask_of(query, query_mask=query_mask)
        key_mask = padding_mask_of(value, value_mask=value_mask, key_mask=key_mask)
        mask = attention_mask_of("attention_mask", attention_mask, query, keys, self.num_heads)
        bias = attention_bias_of(attention_bias, query, keys, self.num_heads)
        if position_ids is not None:
            position_ids = positions_of(query if query_places is None else key, position_ids)

        # Linear: Q, K and V, each as (batch, heads, length, size).
        q = split_heads(self.query_dense, query)
        if isinstance(value, Memory):  # In decoding, the source's were made beforehand.
            k, v = value
        else:
            k = split_heads(getattr(self, "key_dense", self.query_dense), key)  # Reformer has none.
            v = split_heads(self.value_dense, value)
        if self.normalize_heads:
            q, k = self.query_norm.call(q, training), self.key_norm.call(k, training)
        if self.rotary:
            own = _query_positions(query, position_ids, query_places)
            q = self.rotary.rotate(q, own, rotation if query_places is None else None)
            k = self.rotary.rotate(k, positions_of(key, position_ids), rotation)

        has_all_rows = query_places is None and not isinstance(value, Memory)
        if self._method and has_all_rows:  # It replaces the paper's way.
            positions = _positions(query, key, position_ids, cache)
            context = Context(use_causal_mask, query_mask, key_mask, mask, bias, *positions)
            heads, weights = self._by_method(
                q, k, v, context, cache, training, return_attention_scores
            )
        else:  # Scaled dot-product attention, over the keys that each query may see.
            if cache:
                k, v = cache.update(k, v)
            mask = all_of(*padding_masks(query_mask, key_mask), mask)
            if use_causal_mask and cache:
                mask = all_of(mask, cache.causal_mask())
            elif use_causal_mask:
                mask = all_of(mask, causal_mask(ops.shape(q)[2], ops.shape(k)[2]))
            if self._method and query_places is not None:  # It may have a window.
                columns = query_places[:, None], indices(ops.shape(k)[2])
                mask = all_of(mask, self._method.reaches(*columns))
            if self.positions == "alibi":
                positions = _positions(query, key, position_ids, cache, query_places)
                bias = with_alibi(bias, self.num_heads, *positions)
            seed = self.weight_dropout.next_seed(training)
            heads = attend(q, k, v, mask, bias, self.dropout, seed, training)
            weights = attention_weights(q, k, mask, bias) if return_attention_scores else None
        if self.use_gate:
            heads = heads * ops.sigmoid(split_heads(self.gate_dense, query))

        # Concat, and linear.
        outputs = join_heads(self.output_dense, heads)
        return (outputs, weights) if return_attention_scores else outputs

    def init_cache(self, batch_size: Index, max_length: Index | None = None) -> Any:
        """An empty cache for `call_with_cache`, with room for `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        """
        method = self._method or Dense()
        method.require("cache")
        if self.built and not self._grid.is_sequence:
            raise InputError("A cache needs a layer that attends along (batch, length, width).")
        return method.init_cache(self, batch_size, max_length)

    def call_with_cache(
        self,
        inputs: Tensor,
        cache: Any,
        index: Index,
        *,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
        key_position_ids: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Causal self-attention of new tokens, over themselves and the cached ones.

        Args:
            inputs: (batch, new tokens, width).
            cache: From `init_cache` or the previous call.
            index: The cache slot of the first new token.
            attention_mask: (batch, new tokens or 1, cache slots).
            attention_bias: ([batch, [heads,]] new tokens, cache slots).
            position_ids: (batch, new tokens); by default their slots.
            key_position_ids: With those, (batch, cache slots): the position of every token so far.

        Returns:
            (batch, new tokens, width), and the cache with the new tokens in it.
        """
        x = ops.cast(inputs, self.compute_dtype)
        opened = OpenCache(cache, index, x, position_ids, key_position_ids)
        x = self.call(
            query=x,
            value=x,
            attention_mask=attention_mask,
            use_causal_mask=True,
            attention_bias=attention_bias,
            position_ids=opened.positions,
            cache=opened,
        )
        return x, opened.state

    def _by_method(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        context: Context,
        cache: OpenCache | None,
        training: bool | None,
        return_attention_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The heads and any weights, where an `AttentionMethod` takes the place of equation 1."""
        assert self._method
        context = context._replace(
            alibi=self.positions == "alibi",
            training=bool(training),
            dropout=self.dropout,
            seed=self.weight_dropout.next_seed(training),
            return_attention_scores=return_attention_scores,
            weights=tuple(ops.cast(each, self.compute_dtype) for each in self.method_weights),
        )
        return run_method(self._method, q, k, v, context, cache, self.use_xla)


def split_heads(dense: keras.layers.EinsumDense, sequence: Tensor) -> Tensor:
    """Projects (batch, length, width) to (batch, heads, length, size)."""
    return swap_heads(project(dense, sequence))


def join_heads(dense: keras.layers.EinsumDense, heads: Tensor) -> Tensor:
    """Projects (batch, heads, length, size) to (batch, length, width)."""
    return project(dense, swap_heads(heads), input_axes=2)


def with_weights(result: Any) -> tuple[Tensor, Any]:
    """A layer's outputs and its attention weights, which are None unless they were asked for."""
    return result if isinstance(result, tuple) else (result, None)


def _positions(
    query: Tensor,
    key: Tensor,
    position_ids: Tensor | None,
    cache: OpenCache | None,
    places: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The positions of the queries, and of all the keys that they meet."""
    if cache:
        return cache.positions, cache.key_positions
    return _query_positions(query, position_ids, places), positions_of(key, position_ids)


def _query_positions(query: Tensor, position_ids: Tensor | None, places: Tensor | None) -> Tensor:
    """Queries that stand at `places` among the keys have the positions of those keys."""
    if places is None:
        return positions_of(query, position_ids)
    if position_ids is None:
        return places
    return take_per_row(position_ids + ops.zeros_like(places[:, :1]), places)
