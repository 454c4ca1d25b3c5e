"""Multi-head attention: section 3.2.2 of the paper."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import Shape, Tensor, xla_function
from keras_transformer.errors import InputError, check_at_least, check_choice, check_number
from keras_transformer.layers.attention import DistanceRules, attend, swap_heads
from keras_transformer.layers.base import SequenceLayer, arguments_of, register, sequence_width
from keras_transformer.layers.blockwise_attention import attend_blockwise
from keras_transformer.layers.cache import FixedCache, GrowingCache, KeyValueCache
from keras_transformer.layers.dropout import ReplicaDropout
from keras_transformer.layers.masks import all_of, attention_mask_of, padding_mask_of
from keras_transformer.layers.projection import project, xavier_uniform
from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS, rotate

_WINDOW_BLOCK_SIZE = 64


@register
class MultiHeadAttention(SequenceLayer):
    """Attention in several heads, with the call and the weights of Keras's own layer.

    Args:
        num_heads: The number of heads.
        key_dim: The size of a head's queries and keys.
        value_dim: The size of a head's values; `key_dim` by default.
        dropout: The dropout rate of the attention weights.
        use_bias: Whether the four projections have biases.
        use_xla: Compile the attention core with XLA. TF Serving cannot run the result.
        positions: None, "rotary" or "alibi".
        attention_block_size: Work in tiles of this size, with memory linear in the length.
        attention_window: Attend only to keys fewer than this many positions away, in linear time.

    Call with `query` (batch, queries, width) and `value` (batch, keys, any width). The result is
    (batch, queries, width), and with `return_attention_scores` also (batch, heads, queries, keys).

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
        use_xla: bool = False,
        positions: str | None = None,
        attention_block_size: int | None = None,
        attention_window: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(1, num_heads=num_heads, key_dim=key_dim, value_dim=value_dim)
        check_at_least(1, attention_block_size=attention_block_size)
        check_at_least(1, attention_window=attention_window)
        check_number(0, below=1, dropout=dropout)
        check_choice("positions", positions, (None, *RELATIVE_POSITIONS))
        if positions == "rotary" and key_dim % 2:
            raise InputError(f"`key_dim` must be even for rotary positions, but is {key_dim}.")
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = value_dim or key_dim
        self.dropout = dropout
        self.use_bias = use_bias
        self.use_xla = use_xla
        self.positions = positions
        self.attention_block_size = attention_block_size
        self.attention_window = attention_window

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        width = sequence_width("query", query_shape)
        value_width = sequence_width("value", value_shape)
        key_width = value_width if key_shape is None else sequence_width("key", key_shape)
        heads = self.num_heads
        self.query_dense = self._dense("query", "btd,dhk->bthk", (width,), (heads, self.key_dim))
        self.key_dense = self._dense("key", "btd,dhk->bthk", (key_width,), (heads, self.key_dim))
        self.value_dense = self._dense(
            "value", "btd,dhk->bthk", (value_width,), (heads, self.value_dim)
        )
        self.output_dense = self._dense(
            "attention_output", "bthk,hkd->btd", (heads, self.value_dim), (width,)
        )
        self.weight_dropout = ReplicaDropout(self.dropout, dtype=self.dtype_policy, name="dropout")
        self._widths = (width, key_width, value_width)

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
    ) -> Tensor | tuple[Tensor, Tensor]:
        key = value if key is None else key
        self._check_inputs(query, key, value)
        real_queries = padding_mask_of(query, query_mask=query_mask)
        real_keys = padding_mask_of(value, value_mask=value_mask, key_mask=key_mask)
        masks = [
            None if real_queries is None else real_queries[:, None, :, None],
            None if real_keys is None else real_keys[:, None, None, :],
            attention_mask_of(
                "attention_mask", attention_mask, query, key.shape[1], self.num_heads
            ),
        ]
        core = _compiled_core if self.use_xla else _core
        block_size = self.attention_block_size or (self.attention_window and _WINDOW_BLOCK_SIZE)
        rules = self._rules(use_causal_mask)
        outputs, weights = core(
            rules, block_size, self.dropout, return_attention_scores, bool(training)
        )(
            self._heads(self.query_dense, query),
            self._heads(self.key_dense, key),
            swap_heads(project(self.value_dense, value)),
            [mask for mask in masks if mask is not None],
            self.weight_dropout.next_seed(training),
        )
        outputs = self._join_heads(outputs)
        return (outputs, weights) if return_attention_scores else outputs

    def init_cache(self, batch_size: Any, max_length: Any = None) -> KeyValueCache:
        """An empty cache for `call_with_cache`, with room for `max_length` tokens.

        Without `max_length` the cache grows at each step, which a compiled loop does not allow.
        """
        shape = (batch_size, self.num_heads, 0 if max_length is None else max_length)
        return (GrowingCache if max_length is None else FixedCache)(
            key=ops.zeros((*shape, self.key_dim), self.compute_dtype),
            value=ops.zeros((*shape, self.value_dim), self.compute_dtype),
        )

    def call_with_cache(
        self,
        inputs: Tensor,
        cache: KeyValueCache,
        index: Any,
        *,
        attention_mask: Tensor | None = None,
        _num_beams: int = 1,
    ) -> tuple[Tensor, KeyValueCache]:
        """Causal self-attention of new tokens, over themselves and the cached ones.

        Args:
            inputs: (batch, new tokens, width).
            cache: From `init_cache` or the previous call.
            index: The position of the first new token.
            attention_mask: (batch, new tokens or 1, cache slots).
            _num_beams: Private. So many tokens in a row share a position: `Transformer` puts
                beams side by side, and picks each beam's history with `attention_mask`.

        Returns:
            (batch, new tokens, width), and the cache with the new tokens in it.
        """
        inputs = self._as_compute_dtype(inputs)
        start, count = index * _num_beams, ops.shape(inputs)[1]
        slots = start + count if isinstance(cache, GrowingCache) else ops.shape(cache.key)[2]
        if isinstance(start + count, int) and isinstance(slots, int) and start + count > slots:
            raise InputError(f"`cache` has room for {slots} tokens, but needs {start + count}.")
        positions = index + ops.arange(count, dtype="int32") // _num_beams
        cache = type(cache)(
            key=cache.write(cache.key, self._heads(self.key_dense, inputs, positions), start),
            value=cache.write(cache.value, swap_heads(project(self.value_dense, inputs)), start),
        )
        mask, bias = self._rules(causal=True).apply(
            positions,
            ops.arange(slots, dtype="int32") // _num_beams,
            attention_mask_of("attention_mask", attention_mask, inputs, slots, self.num_heads),
        )
        query = self._heads(self.query_dense, inputs, positions)
        return self._join_heads(attend(query, cache.key, cache.value, mask, bias)[0]), cache

    def _memorize(self, memory: Tensor) -> FixedCache:
        """The keys and values of an encoder's (batch, length, width) output."""
        memory = self._as_compute_dtype(memory)
        key, value = project(self.key_dense, memory), project(self.value_dense, memory)
        return FixedCache(swap_heads(key), swap_heads(value))

    def _attend_to_memory(self, inputs: Tensor, memory: FixedCache, mask: Tensor | None) -> Tensor:
        """Cross-attention over the result of `_memorize`, with a (batch, length) padding mask."""
        mask = None if mask is None else ops.cast(mask, "bool")[:, None, None, :]
        return self._join_heads(attend(self._heads(self.query_dense, inputs), *memory, mask)[0])

    def _heads(self, dense: Any, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        """Queries or keys: (batch, length, width) -> (batch, heads, length, size)."""
        heads = swap_heads(project(dense, inputs))
        if self.positions != "rotary":
            return heads
        return rotate(heads, ops.arange(ops.shape(inputs)[1]) if positions is None else positions)

    def _join_heads(self, heads: Tensor) -> Tensor:
        return project(self.output_dense, swap_heads(heads), input_axes=2)

    def _rules(self, causal: bool) -> DistanceRules:
        alibi_heads = self.num_heads if self.positions == "alibi" else None
        return DistanceRules(causal, self.attention_window, alibi_heads)

    def _dense(self, name: str, equation: str, inputs: tuple, outputs: tuple) -> Any:
        dense = keras.layers.EinsumDense(
            equation,
            output_shape=(None, *outputs),
            bias_axes=equation[-len(outputs) :] if self.use_bias else None,
            kernel_initializer=xavier_uniform(inputs, outputs),
            dtype=self.dtype_policy,
            name=name,
        )
        dense.build((None, None, *inputs))
        return dense

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        sequence_width("query", query.shape, self._widths[0])
        sequence_width("value", value.shape, self._widths[2])
        sequence_width("key", key.shape, self._widths[1])
        lengths = (key.shape[1], value.shape[1])
        if all(isinstance(length, int) for length in lengths) and lengths[0] != lengths[1]:
            raise InputError(
                f"`key` must be as long as `value`, {lengths[1]}, but is {lengths[0]}."
            )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, MultiHeadAttention)


def _core(
    rules: DistanceRules,
    block_size: int | None,
    dropout: float,
    return_weights: bool,
    training: bool,
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Everything between the projections, as a function of tensors alone."""

    def core(query: Tensor, key: Tensor, value: Tensor, masks: list, seed: Tensor) -> tuple:
        if block_size and not return_weights:
            tiled = attend_blockwise(query, key, value, masks, rules, block_size, dropout, seed)
            return tiled, None
        rows, columns = (ops.arange(ops.shape(each)[2], dtype="int32") for each in (query, key))
        mask, bias = rules.apply(rows, columns, all_of(*masks))
        return attend(
            query,
            key,
            value,
            mask,
            bias,
            dropout,
            seed,
            return_weights=return_weights,
            training=training,
        )

    return core


@functools.cache  # Layers with the same settings share their compiled programs.
def _compiled_core(*settings: Any) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return xla_function(_core(*settings))
