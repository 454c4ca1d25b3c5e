"""Hiding tokens, and the model that guesses them."""

import keras
import numpy as np
import pytest
from helpers import SMALL_MODEL, assert_close, length_mask, needs_tensorflow, numpy, randomize

import keras_transformer as kt

SPECIAL = {"mask_id": 4, "special_ids": [0, 2, 7], "vocabulary_size": 20}
IDS = np.random.default_rng(0).integers(8, 20, (3, 9)) * length_mask([9, 2, 6], 9)
X, Y = kt.mask_tokens(IDS, **SPECIAL, rate=0.4, seed=0)  # It hides 4, 1 and 2 tokens.
PLACES = np.argsort(Y < 0, axis=1, kind="stable")[:, :4]
AT_PLACES = {"token_ids": X, "mask_positions": PLACES}, np.take_along_axis(Y, PLACES, 1)


def guesser(**options):
    encoder = kt.EncoderModel(20, **SMALL_MODEL, dropout=0.0)
    return randomize(kt.MaskedLanguageModel(encoder, **options))


def mean_loss(logits):
    log_odds = keras.ops.log_softmax(keras.ops.reshape(logits, (-1, 20)))
    chosen = keras.ops.take_along_axis(log_odds, np.maximum(Y, 0).reshape(-1, 1), 1)
    return -keras.ops.sum(chosen * (Y >= 0).reshape(-1, 1).astype("float32")) / (Y >= 0).sum()


def test_masking_follows_the_shares_of_bert_and_spares_special_tokens():
    ids = np.random.default_rng(1).integers(0, 20, (2000, 50))
    ids[0], ids[1, 1:], ids[1, 0] = 0, 2, 9
    inputs, targets = kt.mask_tokens(ids, **SPECIAL, seed=(3, 1))
    is_text, chosen = ~np.isin(ids, [0, 2, 4, 7]), targets >= 0
    assert chosen.sum(1).tolist() == [0, 1, *np.round(0.15 * is_text.sum(1))[2:]]
    assert is_text[chosen].all() and (targets[chosen] == ids[chosen]).all()
    assert (inputs[~chosen] == ids[~chosen]).all() and (targets[~chosen] == -100).all()
    assert np.ptp(chosen.mean(0)) < 0.05  # No column is preferred.
    now, before = inputs[chosen], ids[chosen]
    shares = [np.mean(now == 4), np.mean(now == before)]
    assert shares == pytest.approx([0.8, 0.1 + 0.1 / 16], abs=0.012)
    assert set(now[(now != before) & (now != 4)]) == set(range(20)) - {0, 2, 4, 7}
    assert_close(kt.mask_tokens(ids, **SPECIAL, seed=(3, 1)), (inputs, targets), 0)
    assert (kt.mask_tokens(ids, **SPECIAL, seed=(3, 2))[1] != targets).any()


@pytest.mark.matrix
@pytest.mark.parametrize("loss", [None, kt.TokenCrossEntropy()])
@pytest.mark.parametrize("options", [{}, {"tie_embeddings": False, "use_output_bias": False}])
def test_the_loss_is_the_mean_of_the_hidden_tokens_in_each_form(options, loss):
    model = guesser(**options)
    logits = numpy(model(X))
    assert_close(model(AT_PLACES[0]), np.take_along_axis(logits, PLACES[..., None], 1))
    right = (logits.argmax(2) == Y)[Y >= 0].mean()
    model.compile(loss=loss, run_eagerly=True)
    for batch in ((X, Y), AT_PLACES, (X, np.maximum(Y, 0))):  # Padding is no target either.
        model.reset_metrics()
        found = model.test_on_batch(*batch, return_dict=True)
        assert_close(found["loss"], mean_loss(logits))
        assert loss or found["token_accuracy"] == pytest.approx(right)


def test_the_head_runs_at_the_hidden_places_alone(monkeypatch):
    model, shapes = guesser(), []
    hidden = model.hidden_dense.call
    monkeypatch.setattr(model.hidden_dense, "call", lambda x: shapes.append(x.shape) or hidden(x))
    model.compile(run_eagerly=True)
    model.test_on_batch(X, Y)
    assert keras.backend.backend() == "jax" or tuple(shapes[-1]) == (7, 16)


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "options"), [((X, Y), {"accumulation_steps": 2}), (AT_PLACES, {"jit_compile": True})]
)
def test_two_replicas_give_the_gradient_of_the_mean_loss(batch, options):
    import tensorflow as tf

    from keras_transformer.training.strategy import choose_devices

    plain = guesser()
    with tf.GradientTape() as tape:
        loss = mean_loss(plain(X))
    steps = tape.gradient(loss, [weight.value for weight in plain.weights])
    with choose_devices().strategy.scope():
        model = guesser()
        model.compile(keras.optimizers.SGD(1.0), **options)
    assert_close(model.fit(*batch, shuffle=False, verbose=0).history["loss"][0], loss)
    expected = [w - tf.convert_to_tensor(s) for w, s in zip(plain.weights, steps, strict=True)]
    assert_close(model.get_weights(), expected, 1e-4)


@pytest.mark.matrix
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("ties", [True, False])
def test_it_is_saved_with_its_tie_and_its_loss_and_its_vocabulary_grows(ties, tmp_path):
    model = guesser(tie_embeddings=ties)
    model.compile(label_smoothing=0.1)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(X), model(X), 0)
    assert sum(tuple(each.shape) == (20, 16) for each in loaded.weights) == (1 if ties else 2)
    assert loaded.objective.label_smoothing == 0.1
    assert_close(model.resize_vocabulary(23)(X)[:, :, :20], model(X))


@needs_tensorflow
def test_bad_input_is_named_or_in_a_graph_gives_nan():
    import tensorflow as tf

    model, beyond = guesser(), {"token_ids": X, "mask_positions": np.array([[0], [9], [-1]])}
    for call, message in [
        (lambda: model(beyond), "`mask_positions` must hold whole numbers from 0 to 8"),
        (lambda: model(beyond | {"mask_positions": PLACES[:2]}), "`mask_positions` must have"),
        (lambda: kt.MaskedLanguageModel(kt.ImageEncoder((2, 2, 1), 2, **SMALL_MODEL)), "tokens"),
        (lambda: kt.mask_tokens([[5], [5, 6]], **SPECIAL), "`token_ids` must be"),
        (lambda: kt.mask_tokens([["a"]], **SPECIAL), "`token_ids` must be"),
        (lambda: kt.mask_tokens(IDS, **SPECIAL, rate=15), "`rate`"),
        (lambda: kt.mask_tokens(IDS, **SPECIAL, seed=-1), "`seed`"),
        (lambda: kt.mask_tokens(IDS, **SPECIAL | {"special_ids": 0}), "`special_ids`"),
        (lambda: kt.mask_tokens(IDS, **SPECIAL | {"mask_id": 20}), "`mask_id`"),
        (lambda: kt.mask_tokens(IDS, **SPECIAL | {"special_ids": ["[CLS]"]}), "`special_ids`"),
    ]:
        with pytest.raises(kt.InputError, match=message):
            call()
    assert np.isnan(tf.function(model)(beyond)).all((1, 2)).tolist() == [False, True, True]
