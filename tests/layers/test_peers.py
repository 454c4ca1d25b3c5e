"""Outputs and gradients against Keras's and PyTorch's layers, with copied weights."""

import keras
import numpy as np
import pytest
from helpers import assert_close, gradients, length_mask, normal, randomize

import keras_transformer as kt


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_causal_mask": True},
        {"value_mask": length_mask([6, 3], 6), "query_mask": length_mask([2, 4], 4)},
        {"attention_mask": normal(2, 4, 6) > -0.5, "key_mask": length_mask([5, 6], 6)},
    ],
    ids=["plain", "causal", "padding", "custom"],
)
@pytest.mark.parametrize("use_bias", [True, False])
def test_matches_keras_multi_head_attention(options, use_bias):
    inputs = normal(2, 4, 8), normal(2, 6, 10), normal(2, 6, 12)
    theirs = keras.layers.MultiHeadAttention(3, 4, 5, use_bias=use_bias)
    ours = kt.MultiHeadAttention(3, 4, 5, use_bias=use_bias)
    theirs(*inputs), ours(*inputs)
    ours.set_weights(randomize(theirs).get_weights())

    def results(layer):
        # Keras lets a masked query attend to everything evenly, and we to nothing.
        real = keras.ops.array(options.get("query_mask", np.ones((2, 4)))[..., None], "float32")
        slopes = gradients(lambda *x: layer(*x, **options) * real, inputs, layer.weights)
        outputs, weights = layer(*inputs, **options, return_attention_scores=True)
        return outputs * real, weights * real[:, None], slopes

    assert_close(results(ours), results(theirs))


def in_torch_layout(arrays, is_decoder):
    """Our weights, or their gradients, in the order and shapes of PyTorch's parameters."""
    arrays, attentions, norms = list(arrays), [], []
    for _ in range(1 + is_decoder):
        (q, q_bias, k, k_bias, v, v_bias, out, out_bias, *norm), arrays = arrays[:10], arrays[10:]
        attentions += [np.concatenate([w.reshape(8, 8).T for w in (q, k, v)])]
        attentions += [
            np.concatenate([q_bias, k_bias, v_bias]).ravel(),
            out.reshape(8, 8).T,
            out_bias,
        ]
        norms += norm
    return attentions + [array.T for array in arrays[:4]] + norms + arrays[4:]


@pytest.mark.parametrize("normalize_first", [False, True])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_matches_pytorch_layers(is_decoder, normalize_first):
    torch = pytest.importorskip("torch")
    inputs = [normal(2, 4, 8), normal(2, 7, 8)][: 1 + is_decoder]
    masks = [length_mask([4, 2], 4), length_mask([3, 7], 7)][: 1 + is_decoder]
    ours = (kt.DecoderLayer if is_decoder else kt.EncoderLayer)(
        12, 2, normalize_first=normalize_first
    )
    ours(*inputs)
    kind = torch.nn.TransformerDecoderLayer if is_decoder else torch.nn.TransformerEncoderLayer
    theirs = kind(8, 2, 12, dropout=0.0, batch_first=True, norm_first=normalize_first)
    weights = in_torch_layout(randomize(ours).get_weights(), is_decoder)
    for parameter, array in zip(theirs.parameters(), weights, strict=True):
        parameter.data = torch.tensor(array)

    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    hidden = [torch.tensor(~mask) for mask in masks]
    if is_decoder:
        expected = theirs(*tensors, torch.tensor(~np.tri(4, dtype=bool)), None, *hidden)
    else:
        expected = theirs(*tensors, None, *hidden)
    (expected * torch.tensor(normal(2, 4, 8, seed=9))).sum().backward()

    assert_close(ours(*inputs, *masks), expected.detach().numpy())
    found = gradients(lambda *x: ours(*x, *masks, training=True), inputs, ours.weights)
    assert_close(
        found[: len(inputs)] + in_torch_layout(found[len(inputs) :], is_decoder),
        [each.grad.numpy() for each in (*tensors, *theirs.parameters())],
    )
