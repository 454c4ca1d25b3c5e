"""The layers against the paper's equations."""

from functools import partial

import numpy as np
import paper
import pytest
from helpers import assert_close, gradients, length_mask, normal, numpy, randomize

import keras_transformer as kt

both_norms = pytest.mark.parametrize("normalize_first", [False, True])
with_and_without_xla = pytest.mark.parametrize("use_xla", [False, True])


@pytest.mark.parametrize("mask_shape", [None, (4, 6), (2, 4, 6), (2, 1, 6), (2, 3, 4, 6)])
def test_attention_is_equation_1(mask_shape):
    query, key, value = normal(2, 4, 3, 8), normal(2, 6, 3, 8), normal(2, 6, 3, 5)
    mask, full = None, np.ones((2, 3, 4, 6), bool)
    if mask_shape:
        mask = normal(*mask_shape) > 0
        mask[..., 0] = True
        full &= mask[:, None] if mask.ndim == 3 else mask
    heads = [
        paper.attention(query[:, :, h], key[:, :, h], value[:, :, h], full[:, h]) for h in range(3)
    ]
    assert_close(kt.scaled_dot_product_attention(query, key, value, mask), np.stack(heads, 2))


@pytest.mark.parametrize("width", [16, 7])
def test_sinusoids_are_added_interleaved(width):
    x, layer = normal(2, 30, width), kt.PositionalEncoding()
    assert_close(layer(x), x + paper.sinusoids(30, width))
    assert_close(layer(x, start_index=5), x + paper.sinusoids(35, width)[5:])


def test_far_positions_stay_apart_in_bfloat16():
    encoded = kt.PositionalEncoding(dtype="mixed_bfloat16")(np.zeros((1, 1000, 8)))
    assert_close(encoded[0], paper.sinusoids(1000, 8), 1e-2)


def test_feed_forward_is_equation_2():
    x, layer = normal(2, 5, 8), kt.FeedForward(12)
    layer(x)
    assert_close(randomize(layer)(x), paper.feed_forward(iter(layer.get_weights()), x))


@both_norms
@with_and_without_xla
def test_encoder_layer_joins_padding_and_attention_mask(normalize_first, use_xla):
    x, real = normal(2, 6, 8), length_mask([6, 4], 6)
    custom = (normal(2, 6, 6) > 0) | (np.arange(6) == 0)
    layer = kt.EncoderLayer(12, 2, normalize_first=normalize_first, use_xla=use_xla)
    layer.build(x.shape)
    weights = iter(randomize(layer).get_weights())
    expected = paper.encoder_layer(weights, x, real[:, None] & custom, normalize_first)
    assert_close(layer(x, real, custom), expected)


@both_norms
@with_and_without_xla
def test_decoder_layer_masks_source_and_target_separately(normalize_first, use_xla):
    x, memory = normal(2, 4, 8), normal(2, 7, 10)
    real, real_memory = length_mask([2, 4], 4), length_mask([7, 3], 7)
    layer = kt.DecoderLayer(12, 2, normalize_first=normalize_first, use_xla=use_xla)
    layer.build(x.shape, memory.shape)
    weights = iter(randomize(layer).get_weights())
    expected = paper.decoder_layer(
        weights, x, memory, real[:, None], real_memory[:, None], normalize_first
    )
    assert_close(layer(x, memory, real, real_memory), expected)


def test_decoder_layer_applies_each_attention_mask_to_its_own_attention():
    x, memory, layer = normal(2, 4, 8), normal(2, 4, 8, seed=1), kt.DecoderLayer(12, 2)
    own, cross = ((normal(2, 4, 4, seed=n) > 0) | (np.arange(4) == 0) for n in (2, 3))
    layer(x, memory)
    weights = iter(randomize(layer).get_weights())
    assert_close(
        layer(x, memory, decoder_attention_mask=own, encoder_attention_mask=cross),
        paper.decoder_layer(weights, x, memory, own, cross, False),
    )


@both_norms
def test_only_post_norm_starts_with_small_output_kernels(normalize_first):
    layer = kt.DecoderLayer(256, 4, normalize_first=normalize_first)
    layer.build((None, None, 256), (None, None, 256))
    for sublayer in (layer.self_attention, layer.cross_attention, layer.feed_forward):
        deviation = numpy(sublayer.output_dense.kernel).std() / np.sqrt(2 / 512)
        assert deviation == pytest.approx(1 if normalize_first else 0.1, rel=0.02)


def test_decoder_layer_without_an_encoder_is_a_gpt_block():
    x, layer = normal(2, 4, 8), kt.DecoderLayer(12, 2)
    layer(x)
    weights = iter(randomize(layer).get_weights())
    assert_close(layer(x), paper.decoder_layer(weights, x, None, True, None, False))
    assert next(weights, None) is None


def test_projections_are_xavier_initialised_over_all_heads():
    layer = kt.MultiHeadAttention(8, 32)
    layer.build((None, None, 256), (None, None, 256))
    for kernel in layer.get_weights()[::2]:
        assert kernel.std() == pytest.approx(np.sqrt(2 / (256 + 256)), rel=0.02)


@pytest.mark.parametrize("memory_rows", [3, 1])
def test_the_gradient_written_out_for_training_equals_the_automatic_one(memory_rows):
    inputs, layer = [normal(3, 4, 8), normal(memory_rows, 5, 8)], kt.MultiHeadAttention(2, 4, 3)
    layer(*inputs)
    randomize(layer)
    mask = normal(3, 4, 5) > 0.5  # Some queries have no key left.
    found, expected = (
        gradients(partial(layer, attention_mask=mask, training=training), inputs, layer.weights)
        for training in (True, False)
    )
    assert_close(found, expected)
