"""Scaled dot-product attention, equation 1 of the paper:

Attention(Q, K, V) = softmax(Q Kᵀ / √dₖ) V
"""

from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.gradients import softmax_product
from keras_transformer.backend.tensors import for_each_head, softmax, swap_heads
from keras_transformer.errors import InputError
from keras_transformer.layers.attention.pieces import times_keys, times_values
from keras_transformer.layers.masks import MASKED, attention_mask_of, zero_without_keys
from keras_transformer.layers.residual import drop


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    training: bool | None = None,
) -> Tensor:
    """Equation 1, for (batch, heads, length, size). The weights get dropout if there is a seed."""
    scores = attention_scores(query, key, mask, bias)
    if training and seed is None and value.shape[0] == query.shape[0]:
        # This form has a quicker backward pass.
        outputs = softmax_product(scores, for_each_head(value, query.shape[1]))
    else:
        weights = ops.cast(softmax(scores), value.dtype)
        outputs = times_values(drop(weights, dropout, seed), value)
    return zero_without_keys(outputs, mask)


def attention_scores(
    query: Tensor, key: Tensor, mask: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Q Kᵀ / √dₖ + bias in float32, and very low where the mask is False: (..., queries, keys)."""
    # Scaling before the product keeps float16 in range.
    scores = ops.cast(times_keys(query * query.shape[-1] ** -0.5, key), "float32")
    if mask is not None:
        # The mask is smaller than the scores, and a sum costs nothing in the backward pass.
        bias = ops.where(mask, ops.zeros((), "float32") if bias is None else bias, MASKED)
    return scores if bias is None else scores + bias


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The (batch, heads, queries, keys) weights of `attend`, for a caller who wants to see them."""
    weights = ops.cast(softmax(attention_scores(query, key, mask, bias)), query.dtype)
    return zero_without_keys(weights, mask)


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
    _check_heads(tuple(query.shape), tuple(key.shape), tuple(value.shape))
    mask = attention_mask_of("mask", mask, query, key.shape[1], query.shape[2])
    return swap_heads(attend(swap_heads(query), swap_heads(key), swap_heads(value), mask))


def _check_heads(query: tuple, key: tuple, value: tuple) -> None:
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) != 4:
            raise InputError(
                f"`{name}` must have shape (batch, length, heads, size), but has {shape}."
            )
    if key[2:] != query[2:]:
        raise InputError(f"`key` must have the heads and size of `query` {query}, but has {key}.")
    if value[1:3] != key[1:3] and None not in (*value[1:3], *key[1:3]):
        raise InputError(f"`value` must have the length and heads of `key` {key}, but has {value}.")
