"""Scaled dot-product attention, equation 1 of the paper:

Attention(Q, K, V) = softmax(Q Kᵀ / √dₖ) V
"""

from keras import ops

from keras_transformer.backend import Tensor
from keras_transformer.backend.tensors import softmax, times_transposed
from keras_transformer.layers.attention.heads import check_heads, per_head, swap_heads
from keras_transformer.layers.dropout import drop
from keras_transformer.layers.masks import MASKED, attention_mask_of, zero_without_keys


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs and the weights, for (batch, heads, length, size). Dropout needs a `seed`."""
    weights = ops.cast(softmax(attention_scores(query, key, mask, bias)), value.dtype)
    outputs = per_head(drop(weights, dropout, seed), value)
    return zero_without_keys(outputs, mask), weights


def attention_scores(
    query: Tensor, key: Tensor, mask: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Q Kᵀ / √dₖ + bias in float32, and very low where the mask is False: (..., queries, keys)."""
    # Scaling before the product keeps float16 in range.
    scores = ops.cast(per_head(query * query.shape[-1] ** -0.5, key, times_transposed), "float32")
    if mask is not None:
        # The mask is smaller than the scores, and a sum costs nothing in the backward pass.
        bias = ops.where(mask, ops.zeros((), "float32") if bias is None else bias, MASKED)
    return scores if bias is None else scores + bias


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
    check_heads(tuple(query.shape), tuple(key.shape), tuple(value.shape))
    mask = attention_mask_of("mask", mask, query, key.shape[1], query.shape[2])
    return swap_heads(attend(swap_heads(query), swap_heads(key), swap_heads(value), mask)[0])
