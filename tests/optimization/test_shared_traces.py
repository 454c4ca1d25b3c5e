"""Layers of a kind share one trace in a step, which must give what plain, eager layers give."""

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    needs_tensorflow,
    numpy,
    small_language_model,
    small_model,
    token_batch,
)

import keras_transformer as kt
from keras_transformer.layers.shared_traces import kind_of

pytestmark = needs_tensorflow

LLAMA = {"positions": "rotary", "norm": "rms", "gated": True, "activation": "silu"}
LLAMA |= {"num_key_value_heads": 1, "use_bias": False, "normalize_first": True}
DROPOUT = {"dropout": 0.2, "attention_dropout": 0.1}
INPUTS, TARGETS = token_batch()
IDS = INPUTS["decoder_token_ids"]


@pytest.fixture
def shared_calls(monkeypatch):
    """The trace of each call that used a shared one."""
    from keras_transformer.backend.two_passes import TwoPasses

    calls, call = [], TwoPasses.__call__
    monkeypatch.setattr(TwoPasses, "__call__", lambda *a: calls.append(a[0]) or call(*a))
    return calls


def assert_as_eager(model, inputs, targets=TARGETS, tolerance=1e-5, **options):
    """A step of SGD leaves the same loss, weights and dropout seeds."""
    start, ends = numpy(model.variables), []
    for mode in ({"run_eagerly": True, "jit_compile": False}, {}):
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
        model.compile(keras.optimizers.SGD(0.3), **options | mode)
        loss = model.train_on_batch(inputs, targets, return_dict=True)["loss"]
        ends.append([loss, numpy(model.variables)])
    assert sum(not np.array_equal(*pair) for pair in zip(start, ends[0][1], strict=True)) > 12
    assert_close(*ends, tolerance)


def with_lora(model):
    model.enable_lora(2)
    return model


def with_a_frozen_layer(model):
    """It lies between the trained layers and the loss, so gradients must pass through it."""
    model.token_embedding.trainable = model.decoder_layers[1].trainable = False
    return model


def quantized(model):
    model.quantize("int8")
    return with_lora(model)


def rematerialized(**options):
    with keras.RematScope(mode="full"):
        return small_language_model(**options)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("make", "traces", "lanes", "options"),
    [
        (lambda **a: with_lora(small_language_model(**a, **LLAMA, **DROPOUT)), 1, 2, {}),
        (lambda **a: small_model(**a, **DROPOUT, positions="bucketed"), 2, 1, {}),
        (lambda **a: small_language_model(**a, **DROPOUT), 1, 2, {"accumulation_steps": 2}),
        (lambda **a: small_language_model(**a), 1, 1, {"jit_compile": True}),
        (lambda **a: with_a_frozen_layer(small_language_model(**a)), 2, 1, {}),
        (lambda **a: quantized(small_language_model(**a)), 1, 1, {}),
        (lambda **a: rematerialized(**a, **DROPOUT), 1, 1, {}),
    ],
    ids=["lora", "bucketed", "accumulated", "xla", "frozen", "int8", "rematerialized"],
)
def test_a_shared_trace_gives_the_eager_update(
    make, traces, lanes, options, shared_calls, monkeypatch
):
    from keras_transformer.optimization import tensorflow_step

    monkeypatch.setattr(tensorflow_step, "lane_count", lambda: lanes)
    model = make(num_layers=3)
    is_translator = isinstance(model, kt.Transformer)
    layers = model.encoder_layers if is_translator else model.decoder_layers
    assert_as_eager(model, INPUTS if is_translator else IDS, **options)
    assert len(shared_calls) == (6 if is_translator else 3)
    assert len(set(shared_calls)) == traces
    # A frozen weight has no gradient. The other gradients are of the inputs and the positions.
    beside_weights = len(shared_calls[0]._watched) - len(layers[0].trainable_variables)
    assert beside_weights == (2 if is_translator else 1)


@pytest.mark.slow
def test_a_loss_of_the_users_in_mixed_precision_gives_the_eager_update(shared_calls):
    model = small_language_model(num_layers=3, dtype="mixed_bfloat16")
    assert_as_eager(model, IDS, tolerance=0.02, loss=kt.TokenCrossEntropy())
    assert len(shared_calls) == 3


@pytest.mark.slow
def test_attention_with_a_loop_gives_the_eager_update():
    assert_as_eager(small_language_model(num_layers=3, attention_block_size=2), IDS)


@pytest.mark.slow
def test_each_replica_and_the_validation_share_traces_too(shared_calls):
    import tensorflow as tf

    ends = []
    two = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    for strategy in (tf.distribute.get_strategy(), two):
        with strategy.scope():
            model = small_language_model(num_layers=3)
            model.compile(keras.optimizers.SGD(0.3), run_eagerly=strategy is not two)
        data = (IDS, TARGETS)
        history = model.fit(*data, validation_data=data, shuffle=False, verbose=0).history
        ends.append([history["val_loss"], model.get_weights()])
    assert_close(*ends)
    assert (len(shared_calls), len(set(shared_calls))) == (12, 4)


@pytest.mark.slow
def test_replicas_draw_their_own_dropout_in_a_shared_trace(shared_calls, monkeypatch):
    import tensorflow as tf

    from keras_transformer.layers import shared_traces
    from keras_transformer.optimization import tensorflow_step

    monkeypatch.setattr(tensorflow_step, "lane_count", lambda: 2)
    with tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    ).scope():
        model = small_language_model(num_layers=3, **DROPOUT)
        start, ends = numpy(model.variables), []
        for fewest in (3, 4):
            monkeypatch.setattr(shared_traces, "FEWEST_ALIKE", fewest)
            for variable, value in zip(model.variables, start, strict=True):
                variable.assign(value)
            model.compile(keras.optimizers.SGD(0.3))
            model.fit(IDS, TARGETS, shuffle=False, verbose=0)
            ends.append(numpy(model.variables))
    assert len(shared_calls) == 6
    assert_close(*ends)


def test_whatever_a_user_changes_in_a_layer_makes_it_another_kind():
    class Own(keras.layers.Dense):
        pass

    def own_dense(layer):
        layer.feed_forward.output_dense.__class__ = Own

    changes = [
        lambda layer: setattr(layer.feed_forward, "activation", keras.ops.tanh),
        lambda layer: setattr(layer.feed_forward_residual.dropout, "rate", 0.3),
        lambda layer: setattr(layer.feed_forward_residual.norm, "epsilon", 0.1),
        lambda layer: setattr(layer.self_attention, "attention_window", 2),
        lambda layer: setattr(layer.feed_forward, "call", lambda x, training: x),
        lambda layer: setattr(layer, "activity_regularizer", keras.regularizers.L2()),
        lambda layer: setattr(layer, "dtype_policy", "mixed_bfloat16"),
        lambda layer: setattr(layer, "factor", np.ones(2)),
        lambda layer: layer.self_attention.query_dense.enable_lora(2),
        lambda layer: layer.self_attention.query_dense.enable_lora(2, 7),
        lambda layer: layer.feed_forward.output_dense.quantize("int8"),
        own_dense,
    ]
    layers = [kt.EncoderLayer(8, 2, 0.1, seed=seed) for seed in range(len(changes) + 2)]
    for layer in layers:
        layer.build((None, None, 4))
    for layer, change in zip(layers, changes, strict=False):
        change(layer)
    kinds = list(map(kind_of, layers))
    assert kinds[-1] == kinds[-2] and len(set(kinds)) == len(changes) + 1
