"""The paper's equations in float64 NumPy, one head at a time: what the layers are checked against.

Layer functions take an iterator over `get_weights()`, and use up the weights that are theirs.
"""

import numpy as np


def log_softmax(logits):
    shifted = logits.astype("float64") - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def attention(query, key, value, mask=True):
    """Equation 1, for (batch, length, size)."""
    scores = query.astype("float64") @ key.swapaxes(1, 2) / np.sqrt(query.shape[-1])
    return np.exp(log_softmax(np.where(mask, scores, -np.inf))) @ value


def multi_head(weights, x, memory, mask):
    w_q, b_q, w_k, b_k, w_v, b_v, w_o, b_o = (next(weights) for _ in range(8))
    heads = [
        attention(
            x @ w_q[:, h] + b_q[h], memory @ w_k[:, h] + b_k[h], memory @ w_v[:, h] + b_v[h], mask
        )
        for h in range(w_q.shape[1])
    ]
    return np.concatenate(heads, -1) @ w_o.reshape(-1, w_o.shape[-1]) + b_o


def feed_forward(weights, x):
    """Equation 2."""
    w_1, b_1, w_2, b_2 = (next(weights) for _ in range(4))
    return np.maximum(0, x @ w_1 + b_1) @ w_2 + b_2


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def residual(weights, count, sublayer, x, normalize_first):
    own = iter([next(weights) for _ in range(count)])
    gain, bias = next(weights), next(weights)
    if normalize_first:
        return x + sublayer(own, layer_norm(x, gain, bias))
    return layer_norm(x + sublayer(own, x), gain, bias)


def encoder_layer(weights, x, mask, normalize_first):
    x = residual(weights, 8, lambda w, h: multi_head(w, h, h, mask), x, normalize_first)
    return residual(weights, 4, feed_forward, x, normalize_first)


def decoder_layer(weights, x, memory, mask, memory_mask, normalize_first):
    mask = mask & np.tri(x.shape[1], dtype=bool)
    x = residual(weights, 8, lambda w, h: multi_head(w, h, h, mask), x, normalize_first)
    if memory is not None:
        x = residual(
            weights, 8, lambda w, h: multi_head(w, h, memory, memory_mask), x, normalize_first
        )
    return residual(weights, 4, feed_forward, x, normalize_first)


def sinusoids(length, width):
    table = np.zeros((length, width))
    for position, feature in np.ndindex(length, width):
        angle = position / 10000 ** (2 * (feature // 2) / width)
        table[position, feature] = np.cos(angle) if feature % 2 else np.sin(angle)
    return table


def transformer(weights, source_ids, target_ids, num_layers, normalize_first=False):
    table = next(weights).astype("float64")
    width = table.shape[1]
    memory, x = (
        table[ids] * np.sqrt(width) + sinusoids(ids.shape[1], width)
        for ids in (source_ids, target_ids)
    )
    source_mask, target_mask = (source_ids != 0)[:, None], (target_ids != 0)[:, None]
    for _ in range(num_layers):
        memory = encoder_layer(weights, memory, source_mask, normalize_first)
    if normalize_first:
        memory = layer_norm(memory, next(weights), next(weights))
    for _ in range(num_layers):
        x = decoder_layer(weights, x, memory, target_mask, source_mask, normalize_first)
    if normalize_first:
        x = layer_norm(x, next(weights), next(weights))
    return x @ table.T


def smoothed_loss(logits, targets, smoothing):
    size = logits.shape[-1]
    wanted = (1 - smoothing) * np.eye(size)[targets] + smoothing / size
    return -(wanted * log_softmax(logits)).sum(-1)


def learning_rate(step, width, warmup):
    """Equation 3, with steps counted from 1."""
    return width**-0.5 * min(step**-0.5, step * warmup**-1.5)
