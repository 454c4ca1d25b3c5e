"""The wait for the first step is the time to trace it, so it is traced once and kept small."""

from unittest import mock

import keras
import numpy as np
import pytest
from helpers import assert_close, needs_tensorflow, normal, small_language_model

import keras_transformer as kt
from keras_transformer.optimization.adam import FusedAdam, fused

pytestmark = needs_tensorflow


@pytest.fixture
def traces(monkeypatch):
    """The graph of each trace of the training step."""
    import tensorflow as tf

    from keras_transformer.optimization import tensorflow_step

    graphs, step = [], tensorflow_step.train_step

    def counted(*arguments):
        graphs.append(tf.compat.v1.get_default_graph())
        return step(*arguments)

    monkeypatch.setattr(tensorflow_step, "train_step", counted)
    return graphs


def ragged_batches():
    import tensorflow as tf

    rows = tf.data.Dataset.range(2, 9).map(lambda n: tf.range(1, tf.cast(n, "int32") + 1))
    return rows.padded_batch(3).map(lambda ids: (ids, ids))


@pytest.mark.matrix
@pytest.mark.parametrize("replicas", [1, 2])
def test_batches_of_any_shape_share_one_trace_a_replica(replicas, traces):
    import tensorflow as tf

    strategy = tf.distribute.get_strategy()
    if replicas == 2:
        strategy = tf.distribute.MirroredStrategy(
            ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
        )
    with strategy.scope():
        model = small_language_model()
        schedule = kt.TransformerSchedule(16, 2)
        model.compile(keras.optimizers.AdamW(schedule), metrics=["sparse_categorical_accuracy"])
    model.fit(ragged_batches(), shuffle=False, verbose=0)
    assert len(traces) == replicas and model.optimizer.iterations.numpy() == 3
    kinds = [op.type for op in traces[0].get_operations()]
    assert kinds.count("ResourceApplyAdam") == replicas * len(model.trainable_variables)
    assert kinds.count("Pow") < 10


def test_a_short_last_batch_and_validation_are_not_traced_again(traces, monkeypatch):
    from keras_transformer.optimization import tensorflow_step

    test_step = mock.Mock(wraps=tensorflow_step.test_step)
    monkeypatch.setattr(tensorflow_step, "test_step", test_step)
    model, ids = small_language_model(), np.arange(1, 16, dtype="int32").reshape(5, 3)
    model.compile("sgd")
    model.fit(ids, ids, batch_size=2, validation_data=ragged_batches(), verbose=0)
    assert len(traces) == test_step.call_count == 1


@pytest.mark.slow
def test_a_metric_may_need_a_size_that_the_dataset_leaves_open():
    def length(targets, logits):
        return keras.ops.ones_like(targets, "float32") * float(targets.shape[1])

    model = small_language_model()
    model.compile("sgd", metrics=[length])
    history = model.fit(ragged_batches().take(1), shuffle=False, verbose=0).history
    assert history["length"] == [4]


def test_grappler_is_changed_only_for_the_step_and_keeps_the_users_choice():
    import tensorflow as tf
    from tensorflow.python.eager.context import context

    from keras_transformer.backend.grappler import _with_fewer_passes, fewer_passes

    usual = context().function_call_options.config_proto_serialized
    with pytest.raises(KeyboardInterrupt), fewer_passes():
        assert context().function_call_options.config_proto_serialized != usual
        raise KeyboardInterrupt
    assert context().function_call_options.config_proto_serialized == usual
    chosen = tf.compat.v1.ConfigProto(graph_options={"rewrite_options": {"layout_optimizer": "ON"}})
    passes = _with_fewer_passes(chosen.SerializeToString()).graph_options.rewrite_options
    assert (passes.layout_optimizer, passes.meta_optimizer_iterations) == (passes.ON, passes.ONE)


def test_a_callback_may_freeze_a_layer_just_before_the_first_step(traces):
    model, ids = small_language_model(), np.array([[4, 5, 6]], "int32")
    model.compile("adam")

    def freeze(*_, **__):
        model.decoder_layers[0].trainable = False

    model.fit(ids, ids, callbacks=keras.callbacks.LambdaCallback(on_epoch_begin=freeze), verbose=0)
    assert len(traces) == 1
    assert len(model.optimizer.variables) == 2 + 2 * len(model.trainable_variables)


@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True}, {"use_ema": True, "global_clipnorm": 0.1}], ids=str
)
def test_the_fused_twin_of_adamw_leaves_the_state_that_adamw_would(options):
    states = []
    for change in (fused, lambda optimizer: optimizer):
        variables = [keras.Variable(normal(3, 4), name=name) for name in ("kernel", "bias")]
        optimizer = keras.optimizers.AdamW(kt.TransformerSchedule(4, 2), 0.1, **options)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        optimizer.build(variables)
        assert isinstance(fused(optimizer), FusedAdam)
        for step in range(4):
            change(optimizer).apply([keras.ops.array(normal(3, 4, seed=step))] * 2, variables)
        states.append([*variables, *optimizer.variables])
    assert_close(*states)
