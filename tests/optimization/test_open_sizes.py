"""A step is traced for open sizes and with shared layers, which a user's code must not notice."""

import keras
import numpy as np
import pytest
from helpers import SMALL_MODEL, assert_close, needs_tensorflow, numpy, randomize

import keras_transformer as kt

tf = pytest.importorskip("tensorflow")
pytestmark = needs_tensorflow

IDS = np.array([[5, 6, 7, 8], [9, 3, 4, 0]], "int32")


def classifier(kind=kt.EncoderModel, num_layers=1, **options):
    encoder = kind(20, **SMALL_MODEL | {"dropout": 0.0, "num_layers": num_layers})
    return randomize(kt.SequenceClassifier(encoder, 3, head_dropout=0.0, **options))


def with_open_sizes(targets):
    spec = tf.TensorSpec((None, None), "int32")
    return tf.data.Dataset.from_generator(lambda: [(IDS, targets)], output_signature=(spec, spec))


def test_one_column_of_targets_is_not_spread_over_all_labels():
    model, targets = classifier(problem_type="regression"), IDS[:, :3]
    model.compile("sgd")
    loss = model.evaluate(with_open_sizes(targets), verbose=0)
    assert_close(loss, np.mean((numpy(model(IDS)) - targets) ** 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"have 3 columns|requested shape"):
        model.evaluate(with_open_sizes(targets[:, :1]), verbose=0)


def test_a_metric_may_assert_a_size_that_the_dataset_leaves_open():
    def rows(targets, logits):
        assert logits.shape[0] is not None
        return keras.ops.ones_like(logits[:, 0]) * logits.shape[0]

    model = classifier(problem_type="regression")
    model.compile("sgd", metrics=[rows])
    assert model.evaluate(with_open_sizes(IDS[:, :3]), verbose=0, return_dict=True)["rows"] == 2


def test_an_encoder_with_a_call_of_the_users_shares_no_trace(monkeypatch):
    from keras_transformer.backend.two_passes import TwoPasses

    class Own(kt.EncoderModel):
        def call(self, inputs, training=None):  # It might need second derivatives.
            return super().call(inputs, training)

    monkeypatch.setattr(TwoPasses, "__init__", lambda *_: pytest.fail("A trace is shared."))
    model = classifier(Own, num_layers=3)
    model.compile("sgd")
    labels = np.array([0, 2])
    expected = keras.losses.sparse_categorical_crossentropy(labels, model(IDS), from_logits=True)
    assert_close(model.test_on_batch(IDS, labels, return_dict=True)["loss"], np.mean(expected))
