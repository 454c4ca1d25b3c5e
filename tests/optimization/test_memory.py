"""A search for hyperparameters makes many models in one process, so each must go whole."""

import gc

import keras
import pytest
from helpers import assert_close, needs_tensorflow, normal, small_model, token_batch

from keras_transformer.backend.gradients import standardized

pytestmark = needs_tensorflow


def live_graphs():
    import tensorflow as tf

    keras.utils.clear_session()
    gc.collect()
    return sum(issubclass(type(each), tf.Graph) for each in gc.get_objects())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"dropout": 0.1}, 1),
        ({"dropout": 0.1, "num_layers": 3}, 1),
        pytest.param({"attention_window": 2}, 2, marks=pytest.mark.slow),
        pytest.param({"use_xla": True}, 1, marks=pytest.mark.slow),
    ],
    ids=["plain", "shared", "loops", "xla"],
)
def test_a_deleted_model_leaves_no_graph_behind(options, parts):
    before = live_graphs()
    model = small_model(**options)
    model.compile(accumulation_steps=parts)
    model.fit(*token_batch(), verbose=0)
    assert live_graphs() > before
    del model
    assert live_graphs() <= before


def test_a_written_out_gradient_lives_as_long_as_its_graph():
    """The gradient of a traced function may be asked for at any later time."""
    import tensorflow as tf

    inputs, upstream = tf.constant(normal(2, 5)), tf.constant(normal(2, 5, seed=1))
    traced = tf.function(lambda x: standardized(x, 1e-5, center=True, training=True))
    traced(inputs)
    gc.collect()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        found, expected = traced(inputs), standardized(inputs, 1e-5, center=True, training=False)
    assert_close(*(tape.gradient(each, inputs, upstream) for each in (found, expected)))
