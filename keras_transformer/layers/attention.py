"""Scaled dot-product attention: section 3.2.1 of the paper."""

import dataclasses
from collections.abc import Callable

from keras import ops

from keras_transformer.backend import Tensor, softmax
from keras_transformer.errors import InputError
from keras_transformer.layers.dropout import drop
from keras_transformer.layers.masks import all_of, attention_mask_of
from keras_transformer.layers.relative_positions import alibi_slopes

# Added to float32 scores. Finite, so that a fully masked row gives no NaN.
MASKED = -1e30


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """softmax(Q Kᵀ / sqrt(size)) V, for all heads at once.

    Args:
        query: (batch, queries, heads, size).
        key: (batch, keys, heads, size).
        value: (batch, keys, heads, value size).
        mask: Boolean, True = attend: (queries, keys), (batch, queries, keys) or
            (batch, heads, queries, keys), where any size may be 1.

    Returns:
        (batch, queries, heads, value size). A query that may attend to nothing gets zeros.

    >>> x = np.ones((2, 5, 4, 8), "float32")
    >>> tuple(kt.scaled_dot_product_attention(x, x, x).shape)
    (2, 5, 4, 8)
    """
    query, key, value = (ops.convert_to_tensor(tensor) for tensor in (query, key, value))
    _check_shapes(tuple(query.shape), tuple(key.shape), tuple(value.shape))
    mask = attention_mask_of("mask", mask, query, key.shape[1], query.shape[2])
    outputs, _ = attend(swap_heads(query), swap_heads(key), swap_heads(value), mask)
    return swap_heads(outputs)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    *,
    return_weights: bool = False,
    training: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention on (batch, heads, length, size) tensors. Dropout needs a `seed`.

    Returns the outputs and, on request, the (batch, heads, queries, keys) weights.
    """
    scores = attention_scores(query, key, mask, bias)
    if training and seed is None and not return_weights and value.shape[0] == query.shape[0]:
        outputs, weights = _mix_to_train(scores, value), None
    else:
        weights = ops.cast(softmax(scores), value.dtype)
        outputs = ops.matmul(drop(weights, dropout, seed), value)
    if mask is not None:
        has_keys = ops.cast(ops.any(mask, axis=-1, keepdims=True), value.dtype)
        outputs = outputs * has_keys
        weights = weights * has_keys if return_weights else None
    return outputs, weights if return_weights else None


def _mix_to_train(scores: Tensor, value: Tensor) -> Tensor:
    """softmax(scores) V, with a gradient that takes half the passes over the scores."""

    @ops.custom_gradient
    def mix(scores: Tensor, value: Tensor) -> tuple[Tensor, Callable]:
        weights = softmax(scores)
        outputs = ops.matmul(ops.cast(weights, value.dtype), value)

        def gradient(*args: Tensor, upstream: Tensor | None = None) -> tuple[Tensor, Tensor]:
            upstream = args[0] if upstream is None else upstream
            d_weights = ops.cast(ops.matmul(upstream, transposed(value)), "float32")
            # The softmax needs the weighted mean of `d_weights`, which the outputs already hold.
            mean = ops.sum(ops.cast(upstream, "float32") * ops.cast(outputs, "float32"), axis=-1)
            d_value = ops.matmul(transposed(upstream), ops.cast(weights, value.dtype))
            return (d_weights - mean[..., None]) * weights, transposed(d_value)

        return outputs, gradient

    return mix(scores, value)


def attention_scores(
    query: Tensor, key: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The float32 input of the softmax: (..., queries, keys)."""
    # Scaling before the product keeps float16 in range.
    scores = ops.matmul(query * query.shape[-1] ** -0.5, transposed(key))
    scores = ops.cast(scores, "float32")
    if mask is not None:
        # The mask is smaller than the scores, and a sum costs nothing in the backward pass.
        bias = ops.where(mask, ops.zeros((), "float32") if bias is None else bias, MASKED)
    return scores if bias is None else scores + bias


@dataclasses.dataclass(frozen=True)
class DistanceRules:
    """The parts of attention that depend only on how far a key lies from its query."""

    causal: bool = False
    window: int | None = None
    alibi_heads: int | None = None

    def apply(
        self, query_positions: Tensor, key_positions: Tensor, mask: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Narrows `mask` and gives the bias, for positions (..., queries) and (..., keys)."""
        if self == DistanceRules():
            return mask, None
        behind = query_positions[..., :, None] - key_positions[..., None, :]
        mask = all_of(
            mask,
            behind >= 0 if self.causal else None,
            ops.abs(behind) < self.window if self.window else None,
        )
        if not self.alibi_heads:
            return mask, None
        slopes = ops.convert_to_tensor(alibi_slopes(self.alibi_heads), "float32")
        return mask, -slopes[:, None, None] * ops.cast(ops.abs(behind), "float32")


def swap_heads(tensor: Tensor) -> Tensor:
    """(batch, length, heads, size) <-> (batch, heads, length, size)."""
    return ops.transpose(tensor, (0, 2, 1, 3))


def transposed(matrices: Tensor) -> Tensor:
    """Swaps the last two axes, in the form that TensorFlow folds into a following product."""
    *leading, rows, columns = range(len(matrices.shape))
    return ops.transpose(matrices, (*leading, columns, rows))


def _check_shapes(query: tuple, key: tuple, value: tuple) -> None:
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) != 4:
            raise InputError(
                f"`{name}` must have shape (batch, length, heads, size), but has {shape}."
            )
    if key[2:] != query[2:]:
        raise InputError(f"`key` must have the heads and size of `query` {query}, but has {key}.")
    if value[1:3] != key[1:3] and None not in (*value[1:3], *key[1:3]):
        raise InputError(f"`value` must have the length and heads of `key` {key}, but has {value}.")
