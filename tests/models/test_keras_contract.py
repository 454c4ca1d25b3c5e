"""Keras's words mean on our models what they mean on its own, on any number of replicas."""

import keras
import numpy as np
import paper
import pytest
from helpers import (
    BACKEND,
    SMALL_MODEL,
    assert_close,
    needs_tensorflow,
    normal,
    numpy,
    randomize,
    small_language_model,
    small_model,
    token_batch,
)
from keras import ops

import keras_transformer as kt

# Nine of its eleven real targets are in the first two rows, which the first replica gets.
IDS = np.array([[4, 5, 6, 7, 8, 9], [5, 9, 4, 4, 6, 0], [7, 6, 8, 0, 0, 0]], "int32")
X, Y = IDS[:, :-1], IDS[:, 1:]
LABELS, BY_ROW = np.array([1, 0, 1]), np.array([0.5, 2.0, 0.01], "float32")
SIZES = SMALL_MODEL | {"dropout": 0.0}
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def encoder(**options):
    return kt.EncoderModel(20, **SIZES | options)


def classifier(labels=2, **options):
    return randomize(kt.SequenceClassifier(encoder(), labels, head_dropout=0.0, **options))


def in_keras(model):
    """The same weights, in a model that Keras trains by itself."""
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, model(ids))


def stepped(model, x, y, compiled=None, clip=None, **fitted):
    """The logs and the weights after one step of plain descent."""
    model.compile(keras.optimizers.SGD(1.0, global_clipnorm=clip), **compiled or {})
    logs = model.fit(x, y, shuffle=False, verbose=0, **fitted).history
    return {name: values[0] for name, values in logs.items()}, model.get_weights()


def assert_same_step(ours, theirs):
    assert_close({name: ours[0][name] for name in theirs[0]}, theirs[0])
    assert_close(ours[1], theirs[1], 2e-5)


@pytest.fixture
def strategy():
    from keras_transformer.training.strategy import choose_devices

    return choose_devices().strategy


@pytest.mark.slow
def test_weights_regularizers_and_metrics_of_a_classifier_are_those_of_keras():
    def step(wrap, loss):
        model = classifier()
        model.output_dense.kernel.regularizer = keras.regularizers.L2(0.1)
        options = {"metrics": ["accuracy"], "weighted_metrics": ["accuracy"], "loss_weights": 10.0}
        return stepped(wrap(model), X, LABELS, options | loss, sample_weight=BY_ROW)

    expected = step(in_keras, {"loss": SPARSE})
    assert expected[0]["accuracy"] != expected[0]["weighted_accuracy"]
    assert_same_step(step(lambda model: model, {}), expected)
    assert_same_step(step(lambda model: model, {"loss": SPARSE}), expected)


def test_sample_weights_of_tokens_are_those_of_keras():
    masked = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    weights = np.abs(normal(*Y.shape))
    expected = stepped(
        in_keras(small_language_model()), X, Y, {"loss": masked}, sample_weight=weights
    )
    options = {"label_smoothing": 0.0, "accumulation_steps": 2}
    assert_same_step(
        stepped(small_language_model(), X, Y, options, sample_weight=weights), expected
    )


def masked_mean(targets, logits):
    real = ops.cast(targets != 0, "float32")
    return ops.sum(SPARSE.call(targets, logits) * real) / ops.sum(real)


OWN_LOSSES = {
    "class": (SPARSE, Y),
    "ours": (kt.TokenCrossEntropy(), Y[..., None]),
    "function": (lambda y, logits: SPARSE.call(y, logits), Y),
    "reduced": (masked_mean, Y),
    "negative": (SPARSE, np.where(Y == 0, -100, Y)),
    "function, negative": (lambda y, logits: SPARSE.call(y, logits), np.where(Y == 0, -100, Y)),
    "one-hot": (keras.losses.CategoricalCrossentropy(from_logits=True), np.eye(20)[Y]),
}


@pytest.fixture(scope="module")
def built_in_step():
    return stepped(small_language_model(), X, Y, {"label_smoothing": 0.0}, clip=0.1)


@pytest.mark.matrix
@pytest.mark.parametrize("name", OWN_LOSSES)
@pytest.mark.parametrize("replicas", [1, 2])
def test_an_own_loss_gives_the_built_in_update(name, replicas, built_in_step, request):
    if replicas == 2 and BACKEND != "tensorflow":
        pytest.skip("TensorFlow backend only")
    loss, targets = OWN_LOSSES[name]
    scope = request.getfixturevalue("strategy").scope() if replicas == 2 else keras.name_scope("a")
    with scope:
        found = stepped(small_language_model(), X, targets, {"loss": loss}, clip=0.1)
    assert_same_step(built_in_step, found)


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_an_own_loss_keeps_its_reduction(reduction):
    model = small_language_model()
    losses, weights = paper.smoothed_loss(numpy(model(X)), Y, 0.0), (Y != 0) * BY_ROW[:, None]
    model.compile(loss=type(SPARSE)(from_logits=True, reduction=reduction))
    expected = (losses * weights).sum() / (1 if reduction == "sum" else weights.sum())
    assert_close(model.compute_loss(X, Y, model(X), BY_ROW), expected)


def test_an_own_loss_of_whole_rows_is_a_mean_of_rows():
    model = small_language_model()
    model.compile(loss=lambda y, logits: ops.max(logits, axis=(1, 2)))
    assert_close(model.compute_loss(X, Y, model(X)), numpy(model(X)).max((1, 2)).mean())


def last_row(y, logits):
    return SPARSE.call(y, logits[:, -1])


def shifted(y, logits):
    return SPARSE.call(y[:, 1:], logits[:, :-1])


def gaussian(y, outputs):
    return ops.square(y - outputs[..., 0]) * ops.exp(-outputs[..., 1]) + outputs[..., 1]


def of_pairs(y, vectors):
    return ops.sum(ops.square(vectors[::2] - vectors[1::2]), axis=-1)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("make", "loss", "y"),
    [
        (small_language_model, last_row, np.array([0, 1, 2, 0])),
        (small_language_model, shifted, np.arange(20).reshape(4, 5) % 19 + 1),
        (small_language_model, gaussian, normal(4, 5).round()),
        (lambda: randomize(kt.TokenClassifier(encoder(), 2)), gaussian, normal(4, 5) * 3),
        (lambda: randomize(kt.EmbeddingModel(encoder())), of_pairs, np.zeros(4)),
    ],
    ids=["a label a row", "shifted", "whole scores", "scores", "pairs"],
)
def test_an_own_loss_of_other_shapes_or_targets_is_the_mean_of_its_values(make, loss, y):
    model, x = make(), np.arange(20).reshape(4, 5) % 9 + 4
    expected = numpy(loss(ops.cast(y, "float32"), model(x))).mean()
    model.compile("sgd", loss)
    assert_close(model.evaluate(x, [y], verbose=0), expected)


def test_metrics_of_any_shape_get_the_targets_as_they_were_given():
    def marks(y, logits):
        return ops.sum(ops.cast(y == -100, "float32"))

    def lengths(y, logits):
        return ops.sum(ops.cast(y > 0, "float32"), axis=1)

    model, y = small_language_model(), np.where(Y == 0, -100, Y)
    model.compile("sgd", SPARSE, metrics=[marks, lengths, lambda y, logits: ops.abs(y)])
    logs = model.evaluate(X, y, verbose=0, return_dict=True)
    assert_close([logs[n] for n in ("marks", "lengths", "<lambda>")], [4.0, 11 / 3, Y.sum() / 11])


@pytest.mark.parametrize(
    ("metric", "y"),
    [
        (lambda: keras.metrics.PearsonCorrelation(axis=0), normal(3, 1)),
        (lambda: keras.metrics.BinaryIoU(threshold=0.0), np.eye(3)),
    ],
)
@pytest.mark.filterwarnings("ignore:You are passing weight")
def test_a_metric_of_the_whole_batch_gives_what_it_gives_alone(metric, y):
    model = classifier(y.shape[1], problem_type="regression")
    model.compile(metrics=[metric()])
    assert_close(model.evaluate(X, y, verbose=0)[1], metric()(y, model(X)))


class Seen(keras.Metric):
    """Not a `MeanMetricWrapper`, so Keras would show it the padding."""

    def __init__(self, name="seen", **options):
        super().__init__(name=name, **options)
        self.total = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(sample_weight))

    def result(self):
        return self.total.value


@pytest.mark.parametrize("loss", [None, SPARSE], ids=["built-in", "own"])
def test_metrics_skip_padding_and_come_back_from_a_file(loss, tmp_path):
    model = small_language_model()
    right = (numpy(model(X)).argmax(-1) == Y) | (Y == 0)
    model.compile("sgd", loss, metrics=["accuracy", Seen()])
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras", custom_objects={"Seen": Seen})
    logs = model.evaluate(X, Y, sample_weight=BY_ROW, verbose=0, return_dict=True)
    assert_close([logs["seen"], logs["accuracy"]], [11.0, right[Y != 0].mean()])


@pytest.mark.slow
@needs_tensorflow
def test_token_cross_entropy_is_exact_in_a_model_of_ones_own(strategy):
    """Keras needs a first batch that the replicas share equally."""
    x, y = (np.pad(each, [(0, 1), (0, 0)]) for each in (X, Y))
    expected = stepped(small_language_model(), x, y, {"label_smoothing": 0.1})
    with strategy.scope():
        loss = kt.TokenCrossEntropy.from_config(kt.TokenCrossEntropy(0, 0.1).get_config())
        found = stepped(in_keras(small_language_model()), x, y, {"loss": loss})
    assert_same_step(expected, found)


def test_token_cross_entropy_follows_its_formula():
    logits, loss = normal(3, 5, 20), kt.TokenCrossEntropy(ignore_id=4, label_smoothing=0.2)
    hidden = logits * (Y != 6)[..., None]
    real = ~np.isin(Y, (0, 4, 6))
    expected = (paper.smoothed_loss(logits, Y, 0.2) * BY_ROW[:, None])[real].sum() / real.sum()
    assert_close(loss(np.where(Y == 0, -1, Y), keras.layers.Masking()(hidden), BY_ROW), expected)
    with pytest.raises(kt.InputError, match="ids end at 19, but the targets have 20"):
        loss(Y + 11, logits)


@pytest.mark.slow
@needs_tensorflow
def test_compute_loss_on_two_replicas_gives_the_gradient_of_one(strategy):
    import tensorflow as tf

    def made():
        model = small_language_model()
        model.token_embedding.embeddings.regularizer = keras.regularizers.L2(0.01)
        model.compile()
        return model

    def loss_and_gradient(model, x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x))
        return loss, tape.gradient(loss, model.token_embedding.embeddings.value)

    with strategy.scope():
        model = made()
    data = next(
        iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y))))
    )
    shares = tf.function(lambda: strategy.run(loss_and_gradient, (model, *data)))()
    found = [strategy.reduce("SUM", each, axis=None) for each in shares]
    assert_close(found, loss_and_gradient(made(), X, Y))


class Doubled(kt.LanguageModel):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight)


class Cooled(kt.LanguageModel):
    def call(self, inputs, training=None):
        return super().call(inputs, training) / 2


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "options", "compiled"),
    [(Doubled, {}, {"loss_weights": [2.0]}), (Cooled, {"output_scale": 0.5}, {})],
)
def test_the_methods_of_a_subclass_are_called(kind, options, compiled):
    expected = stepped(small_language_model(**options), X, Y, compiled)
    assert_same_step(expected, stepped(randomize(kind(20, **SIZES)), X, Y))
    with pytest.raises(kt.InputError, match="`consistency_weight` must be 0"):
        kind(20, **SIZES).compile(consistency_weight=1.0)


@pytest.mark.slow
def test_an_activity_regularizer_of_the_model_counts():
    plain, model = small_language_model(), small_language_model(activity_regularizer="l2")
    penalty = 0.01 * np.square(numpy(model(X))).sum() / len(X)
    assert_close(stepped(model, X, Y)[0]["loss"], stepped(plain, X, Y)[0]["loss"] + penalty)


@pytest.mark.slow
def test_a_row_without_tokens_only_fills_a_batch():
    x, labels = np.pad(X, [(0, 2), (0, 0)]), np.pad(LABELS, (0, 2))
    options = {"metrics": [Seen()]}
    assert_same_step(stepped(classifier(), x, labels, options), stepped(classifier(), X, LABELS))
    assert numpy(options["metrics"][0].result()) == 3


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("make", "y", "message"),
    [
        (classifier, np.array([0.9, 0.1, 1.0]), "must be whole ids"),
        (lambda: classifier(problem_type="multi_label"), np.full((3, 2), -1), "from 0 to 1"),
        (small_language_model, Y + 0.5, "must be whole ids"),
        (small_language_model, Y + 11, "ids end at 19"),
    ],
)
def test_impossible_targets_are_an_error_or_nan(make, y, message):
    model = make()
    model.compile(jit_compile=BACKEND != "torch")
    if BACKEND == "jax":
        assert np.isnan(stepped(model, X, y)[0]["loss"])
        return
    with pytest.raises(Exception, match=message):
        model.fit(X, y, verbose=0)


def test_a_sparse_loss_of_a_classifier_skips_negative_labels_and_refuses_soft_ones():
    model = classifier()
    model.compile("sgd", SPARSE)
    logits = model(X)
    assert_close(
        model.compute_loss(X, np.array([1, -1, 1]), logits), SPARSE(np.ones(2), logits[::2])
    )
    with pytest.raises(kt.InputError, match="must be whole ids"):
        model.compute_loss(X, np.array([0.9, 0, 1]), logits)


def test_targets_of_another_length_are_refused():
    model = small_language_model()
    model.compile()
    with pytest.raises(kt.InputError, match="`y` must have shape"):
        model.train_on_batch(X, Y[:, 1:])


@pytest.mark.matrix
@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch has no XLA, and raises")
@pytest.mark.parametrize("wrong", [20, -1, 4.5])
def test_an_unknown_id_under_xla_gives_nan(wrong):
    model = small_language_model()
    model.compile(jit_compile=True)
    assert np.isnan(model.train_on_batch(np.where(X == 9, wrong, X), Y)[0])


@pytest.mark.parametrize(
    "callback",
    [keras.callbacks.ReduceLROnPlateau("loss"), keras.callbacks.LearningRateScheduler(abs)],
)
def test_a_callback_that_sets_the_rate_needs_no_schedule(callback):
    model = small_language_model(dtype="mixed_float16")
    model.compile()
    with pytest.raises(kt.InputError, match=f"{type(callback).__name__} sets the learning rate"):
        model.fit(X, Y, callbacks=[callback])
    assert int(model.optimizer.iterations.numpy()) == 0


def test_a_plain_rate_falls_on_a_plateau():
    model = small_language_model()
    model.compile(keras.optimizers.SGD(1e-9))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, factor=0.5)
    model.fit(X, Y, epochs=2, callbacks=[plateau], verbose=0)
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(5e-10)


@needs_tensorflow
def test_ragged_ids_are_refused_by_name():
    import tensorflow as tf

    model, rows = small_language_model(), [[4, 5, 6], [7]]
    model.compile()
    ragged = tf.ragged.constant(rows)
    for use in (model, model.predict, lambda ids: model.fit(ids, ids, verbose=0)):
        with pytest.raises(kt.InputError, match="must have rows of one length"):
            use(ragged)
    with pytest.raises(kt.InputError, match="`token_ids` must have rows of one length"):
        model.generate(rows, max_new_tokens=2)


def test_decode_follows_the_mask_that_encode_gives():
    model, (x, _) = small_model(), token_batch()
    source, target = x["encoder_token_ids"], x["decoder_token_ids"]
    assert_close(model.decode(target, model.encode(source.tolist())), model(x))
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in x}
    memory = model.encode(inputs["encoder_token_ids"])
    pooled = keras.layers.GlobalAveragePooling1D()(memory)
    logits, means = keras.Model(
        inputs, [model.decode(inputs["decoder_token_ids"], memory), pooled]
    )(x)
    assert_close([logits, means[1]], [model(x), numpy(model.encode(source[1:2, :3]))[0].mean(0)])


def tied_head(ids):
    body = encoder()
    return body.token_embedding(body(ids)[:, 1:], reverse=True)


def table_first(ids):
    body = encoder()
    before = ops.cast(ops.argmax(body.token_embedding(ids), axis=-1), "int32")
    return body.encoder_layers[0](body(before + 1))


def two_heads(ids):
    body = encoder()
    return [kt.SequenceClassifier(body, 2)(ids), kt.TokenClassifier(body, 3)(ids), body(ids)]


@pytest.mark.matrix
@pytest.mark.parametrize("outputs_of", [tied_head, table_first, two_heads])
def test_shared_layers_are_shared_again_when_loaded(outputs_of, tmp_path):
    ids = keras.Input((5,), dtype="int32")
    model = randomize(keras.Model(ids, outputs_of(ids)))
    for name in ("first.keras", "second.keras"):
        model.save(tmp_path / name)
        expected, model = model, keras.models.load_model(tmp_path / name)
        assert len(model.weights) == len(expected.weights)
        assert_close(model(X), expected(X))


@needs_tensorflow
def test_tensorflows_own_save_has_a_signature_and_no_xla(tmp_path):
    import tensorflow as tf

    model = randomize(encoder(use_xla=True))
    model(X)
    tf.saved_model.save(model, tmp_path)
    assert b"Xla" not in (tmp_path / "saved_model.pb").read_bytes()
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = loaded.signature_def["serving_default"]
        feed = {signature.inputs["token_ids"].name: IDS}
        found = session.run(signature.outputs["output_0"].name, feed)
    assert_close(found, model(IDS))
