"""A model that reads only some rows skips the others in its last layer, and no result changes."""

import keras
import numpy as np
import pytest
from helpers import SMALL_MODEL, assert_close, gradients, needs_tensorflow, normal, numpy, randomize

import keras_transformer as kt
from keras_transformer.layers.pooling import pool

IDS = np.array([[5, 6, 7, 8, 9, 4], [0, 0, 3, 4, 0, 5], [0, 0, 0, 0, 0, 0]], "int32")
PLACES = np.array([[4, 0], [2, 5], [1, 1]], "int32")
INPUTS = [
    IDS,
    {"token_ids": IDS, "padding_mask": IDS > 0},
    {"token_ids": IDS, "position_ids": np.array([[0, 1, 5, 0, 1, 2]])},  # Packed, with a gap
]
OPTIONS = [
    {"positions": "rotary", "attention_window": 3, "normalize_first": True, "gated": True},
    {"positions": "learned", "add_bucketed_positions": True, "num_layers": 2},
    {"positions": "alibi", "attention_block_size": 2, "pad_token_id": None},
    {"positions": "rotary", "num_key_value_heads": 1, "normalize_heads": True, "use_xla": True},
    {"positions": "bucketed", "attention_window": 2, "norm": "rms"},
    {"attention_method": kt.attention.Longformer(2, global_tokens=1)},
]


def encoder(kind=kt.EncoderModel, **options):
    return randomize(kind(20, **SMALL_MODEL | {"dropout": 0.0} | options))


@pytest.mark.matrix
@pytest.mark.parametrize("options", OPTIONS)
def test_the_states_at_some_places_are_those_of_a_whole_call(options):
    model = encoder(**options)
    for inputs in INPUTS[:2] if model.attention_method else INPUTS:
        expected = np.take_along_axis(numpy(model(inputs)), PLACES[..., None], 1)
        assert_close(model.states_at(inputs, keras.ops.convert_to_tensor(PLACES)), expected)


def test_a_classifier_has_the_gradients_of_the_whole_last_layer():
    body = encoder(**OPTIONS[0])
    model = randomize(kt.SequenceClassifier(body, 3, head_dropout=0.0))

    def whole():
        return model.output_dense(pool(body(IDS, training=True), IDS > 0, "first"))

    assert_close(model(IDS), whole())
    found = gradients(lambda: model(IDS, training=True), [], model.weights)
    assert_close(found, gradients(whole, [], model.weights))


@needs_tensorflow
@pytest.mark.parametrize("images", [False, True])
def test_the_last_feed_forward_network_of_a_classifier_sees_one_row_of_each_input(images):
    import tensorflow as tf

    options = SMALL_MODEL | {"num_layers": 2}
    body = kt.ImageEncoder((2, 10, 1), 2, **options) if images else kt.EncoderModel(20, **options)
    model, inputs = kt.SequenceClassifier(body, 2), normal(3, 2, 10, 1) if images else IDS
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(inputs).graph
    shapes = [op.outputs[0].shape for op in graph.get_operations() if op.type == "MatMul"]
    assert [rows for rows, width in shapes if width == body.intermediate_dim] == [3 * 6, 3]
    assert [tuple(each.shape) for each in model.hidden_states(inputs)] == [(3, 6, 16)] * 3


def test_an_embedder_pools_the_first_token_after_its_prompt():
    body, is_pooled = encoder(), np.tile(np.arange(6) >= 3, (3, 1))
    found = kt.EmbeddingModel(body, pooling="first")({"token_ids": IDS, "pooling_mask": is_pooled})
    assert_close(found, numpy(body(IDS))[:, 3] * [[1], [1], [0]])


def test_a_subclass_and_a_regularizer_still_see_every_state():
    class Reversed(kt.EncoderModel):
        def call(self, inputs, training=None):
            return keras.ops.flip(super().call(inputs, training), 1)

    body = encoder(Reversed, activity_regularizer="l2")
    model = kt.SequenceClassifier(body, 2)
    expected = model.output_dense(body(IDS[:1])[:, 0]), body.losses
    assert_close((model(IDS[:1]), model.losses), expected)


def test_a_last_layer_of_the_users_still_sees_every_state():
    class Reversed(kt.EncoderLayer):
        def call(self, inputs, **options):
            return keras.ops.flip(super().call(inputs, **options), 1)

    body = encoder()
    body.encoder_layers[-1].__class__ = Reversed
    model = kt.SequenceClassifier(body, 2)
    assert_close(model(IDS[:1]), model.output_dense(body(IDS[:1])[:, 0]))


def test_an_encoder_keeps_its_precision_under_a_head_with_another():
    body = encoder()
    model = kt.SequenceClassifier(body, 2, dtype="mixed_bfloat16")
    assert_close(model(IDS[:1]), model.output_dense(body(IDS[:1])[:, 0]), 1e-6)
    packed = {"token_ids": IDS[:1], "pooling_mask": np.arange(6)[None, None] >= 2}
    model = kt.EmbeddingModel(body, pooling="first", dtype="mixed_bfloat16")
    assert_close(model(packed), body(IDS[:1])[:, 2:3], 1e-6)
    model = kt.MaskedLanguageModel(body, dtype="mixed_bfloat16")
    found = model({"token_ids": IDS[:1], "mask_positions": np.array([[2]])})
    assert_close(found, model(IDS[:1])[:, 2:3], 1e-5)
