"""Multi-head attention, section 3.2.2 of the paper:

MultiHead(Q, K, V) = Concat(head₁, ..., headₕ) Wᴼ, where headᵢ = Attention(Q Wᵢᑫ, K Wᵢᴷ, V Wᵢⱽ)
"""

from typing import Any

from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.backend.tensors import indices
from keras_transformer.layers.attention.cache import check_room, slot_count
from keras_transformer.layers.attention.choice import check_features, chosen_method, run_method
from keras_transformer.layers.attention.heads import heads_dense, join_heads, split_heads
from keras_transformer.layers.attention.method import AttentionMethod, Context, method_of
from keras_transformer.layers.base import SequenceLayer, register, sequence_width
from keras_transformer.layers.dropout import ReplicaDropout
from keras_transformer.layers.masks import attention_bias_of, attention_mask_of, padding_mask_of
from keras_transformer.layers.relative_positions import (
    RELATIVE_POSITIONS,
    ROTARY_PAIRINGS,
    positions_of,
    rotate,
)
from keras_transformer_runtime.errors import InputError, check_at_least, check_choice, check_number


@register
class MultiHeadAttention(SequenceLayer):
    """Attention in several heads, with the call and the weights of Keras's own layer.

    Args:
        num_heads: The number of heads.
        key_dim: The size of a head's queries and keys.
        value_dim: The size of a head's values; `key_dim` by default.
        dropout: The dropout rate of the attention weights.
        use_bias: Whether the four projections have biases.
        output_gain: A factor on the initial Wᴼ.

    The other arguments are those of `EncoderLayer`.

    Call with `query` (batch, queries, width) and `value` (batch, keys, any width). The result is
    (batch, queries, width), and with `return_attention_scores` also (batch, heads, queries, keys).
    `attention_bias` is shaped like `attention_mask`, and is added to the scores. `position_ids`,
    (batch, length), are the rotary or ALiBi positions of queries and keys alike.

    >>> query, value = np.ones((2, 4, 16)), np.ones((2, 7, 16))
    >>> tuple(kt.MultiHeadAttention(num_heads=2, key_dim=8)(query, value).shape)
    (2, 4, 16)
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        *,
        num_key_value_heads: int | None = None,
        positions: str | None = None,
        rotary_base: float = 10000,
        rotary_pairing: str = "halves",
        use_xla: bool = False,
        attention_block_size: int | None = None,
        attention_window: int | None = None,
        attention_method: AttentionMethod | None = None,
        output_gain: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = key_dim if value_dim is None else value_dim
        self.dropout = dropout
        self.use_bias = use_bias
        self.num_key_value_heads = num_heads if num_key_value_heads is None else num_key_value_heads
        self.positions = positions
        self.rotary_base = rotary_base
        self.rotary_pairing = rotary_pairing
        self.use_xla = use_xla
        self.attention_block_size = attention_block_size
        self.attention_window = attention_window
        self.attention_method = method_of(attention_method)
        self.output_gain = output_gain
        self._check_arguments()
        self._method = chosen_method(self.attention_method, attention_block_size, attention_window)
        check_features(self._method, Context(alibi=positions == "alibi", dropout=dropout))

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        width = sequence_width("query", query_shape)
        value_width = sequence_width("value", value_shape)
        key_width = value_width if key_shape is None else sequence_width("key", key_shape)
        self._widths = (width, key_width, value_width)

        def add(attribute: str, name: str, inputs: tuple, outputs: tuple, gain: float = 1) -> None:
            dense = heads_dense(inputs, outputs, self.use_bias, gain, self.dtype_policy, name)
            self._add(attribute, dense, (None, None, *inputs))

        heads, shared = self.num_heads, self.num_key_value_heads
        add("query_dense", "query", (width,), (heads, self.key_dim))
        if not self._method.uses_queries_as_keys:
            add("key_dense", "key", (key_width,), (shared, self.key_dim))
        add("value_dense", "value", (value_width,), (shared, self.value_dim))
        add("output_dense", "attention_output", (heads, self.value_dim), (width,), self.output_gain)
        dropout = ReplicaDropout(self.dropout, dtype=self.dtype_policy, name="dropout")
        self._add("weight_dropout", dropout, (None, heads, None, None))
        self.method_weights = self._method.add_weights(self)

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
    ) -> Tensor | tuple[Tensor, Tensor]:
        key = value if key is None else key
        self._check_inputs(query, key, value)
        context = self._context(query, key.shape[1], attention_mask, attention_bias)._replace(
            causal=use_causal_mask,
            query_mask=padding_mask_of(query, query_mask=query_mask),
            key_mask=padding_mask_of(value, value_mask=value_mask, key_mask=key_mask),
            query_positions=positions_of(query, position_ids),
            key_positions=positions_of(key, position_ids),
            training=bool(training),
            seed=self.weight_dropout.next_seed(training),
            return_attention_scores=return_attention_scores,
        )
        heads = self._heads(query, key, value, context.query_positions, context.key_positions)
        outputs, weights = run_method(self._method, *heads, context, self.use_xla)
        outputs = join_heads(self.output_dense, outputs)
        return (outputs, weights) if return_attention_scores else outputs

    def init_cache(self, batch_size: Any, max_length: Any = None) -> Any:
        """An empty cache for `call_with_cache`, with room for `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        """
        self._method.require("cache")
        return self._method.init_cache(self, batch_size, max_length)

    def call_with_cache(
        self,
        inputs: Tensor,
        cache: Any,
        index: Any,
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
        if (position_ids is None) != (key_position_ids is None):
            raise InputError("`position_ids` and `key_position_ids` must be given together.")
        x = self._as_compute_dtype(inputs)
        count = ops.shape(x)[1]
        check_room(cache, index + count)
        slots = slot_count(cache, index, count)
        positions = positions_of(x, position_ids, index)
        context = self._context(x, slots, attention_mask, attention_bias)._replace(
            causal=True,
            query_positions=positions,
            key_positions=indices(slots)[None] if position_ids is None else key_position_ids,
        )
        check_features(self._method, context._replace(attention_mask=None))
        heads = self._heads(x, x, x, positions, positions)
        outputs, cache = self._method.attend_with_cache(*heads, cache, index, context)
        return join_heads(self.output_dense, outputs), cache

    def _heads(
        self, query: Tensor, key: Tensor, value: Tensor, query_places: Tensor, key_places: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each from (batch, length, width) to (batch, heads, length, size)."""

        def placed(heads: Tensor, places: Tensor) -> Tensor:
            if self.positions != "rotary":
                return heads
            return rotate(heads, places, self.rotary_base, self.rotary_pairing)

        key_dense = self.query_dense if self._method.uses_queries_as_keys else self.key_dense
        return (
            placed(split_heads(self.query_dense, query), query_places),
            placed(split_heads(key_dense, key), key_places),
            split_heads(self.value_dense, value),
        )

    def _context(self, query: Tensor, keys: Any, mask: Tensor, bias: Tensor) -> Context:
        return Context(
            attention_mask=attention_mask_of("attention_mask", mask, query, keys, self.num_heads),
            attention_bias=attention_bias_of(bias, query, keys, self.num_heads),
            alibi=self.positions == "alibi",
            dropout=self.dropout,
            weights=tuple(self._as_compute_dtype(weight) for weight in self.method_weights),
        )

    def _check_arguments(self) -> None:
        heads, shared = self.num_heads, self.num_key_value_heads
        check_at_least(1, num_heads=heads, num_key_value_heads=shared)
        check_at_least(1, key_dim=self.key_dim, value_dim=self.value_dim)
        check_number(0, below=1, dropout=self.dropout)
        check_number(1, rotary_base=self.rotary_base)
        check_choice("positions", self.positions, (None, *RELATIVE_POSITIONS))
        check_choice("rotary_pairing", self.rotary_pairing, ROTARY_PAIRINGS)
        if heads % shared:
            raise InputError(f"`num_key_value_heads` must divide {heads} heads, but is {shared}.")
        if self.positions == "rotary" and self.key_dim % 2:
            raise InputError(f"`key_dim` must be even for rotary positions, but is {self.key_dim}.")

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        sequence_width("query", query.shape, self._widths[0])
        sequence_width("value", value.shape, self._widths[2])
        sequence_width("key", key.shape, self._widths[1])
        lengths = (key.shape[1], value.shape[1])
        if all(isinstance(length, int) for length in lengths) and lengths[0] != lengths[1]:
            raise InputError(
                f"`key` must be as long as `value`, {lengths[1]}, but is {lengths[0]}."
            )
        if tuple(query.shape[1:]) != tuple(key.shape[1:]):
            self._method.require("cross_attention")
