"""Whatever Keras does to a model works on ours, or is refused by name."""

import keras
import numpy as np
import paper
import pytest
from helpers import (
    BACKEND,
    SMALL_MODEL,
    assert_close,
    needs_tensorflow,
    numpy,
    randomize,
    small_language_model,
    small_model,
    token_batch,
)

import keras_transformer as kt
from keras_transformer.models.copies import copy_weights

X, Y = token_batch()
MODELS = {
    "transformer": (lambda: small_model(positions="bucketed", normalize_first=True), X),
    "language": (lambda: small_language_model(tie_embeddings=False, use_output_bias=True), Y),
    "encoder": (lambda: randomize(kt.EncoderModel(20, **SMALL_MODEL)), Y),
}
every_model = pytest.mark.parametrize(("make", "x"), MODELS.values(), ids=MODELS)
no_warnings = pytest.mark.filterwarnings("error::UserWarning:keras.src.saving")


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def quantized(model):
    model.quantize("int8")
    return model


@every_model
def test_summary_gives_every_shape(make, x, capsys):
    make().summary(expand_nested=True, line_length=120)
    printed = capsys.readouterr().out
    assert "(None, None, 16)" in printed and "?" not in printed


@pytest.mark.matrix
@every_model
def test_it_clones_and_goes_into_a_functional_model(make, x):
    model = make()
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    inputs = keras.tree.map_structure(lambda _: keras.Input((None,), dtype="int32"), x)
    assert_close(keras.Model(inputs, clone(inputs))(x), model(x))


@pytest.mark.matrix
@no_warnings
@pytest.mark.parametrize(("length", "positions"), [(None, "bucketed"), (4, "learned")])
def test_encode_and_decode_wire_whole_functional_models(length, positions, tmp_path):
    model, ids = small_model(positions=positions), keras.Input((length,), dtype="int32")
    encoder = keras.Model(ids, model.encode(ids))
    assert any(weight is model.weights[0] for weight in encoder.weights)
    assert_close(reloaded(encoder, tmp_path)(Y), model.encode(Y))
    whole = keras.Model(ids, model.decode(ids, model.encode(ids), keras.ops.not_equal(ids, 0)))
    assert len(whole.weights) == len(model.weights)
    assert_close(whole(Y), model(dict.fromkeys(X, Y)))


@pytest.mark.slow
@needs_tensorflow
@every_model
def test_it_exports_for_ids_of_any_shape(make, x, tmp_path):
    import tensorflow as tf

    model = make()
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(x), model(x))


@pytest.mark.slow
@no_warnings
def test_frozen_layers_stay_frozen_through_saving_and_keep_the_optimizers_state(tmp_path):
    model = small_model()
    model.encoder_layers[0].trainable = model.decoder_layers[0].feed_forward.trainable = False
    model.compile(keras.optimizers.Adam(0.1))
    model.train_on_batch(X, Y)
    loaded = reloaded(model, tmp_path)
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)
    loaded.train_on_batch(X, Y)
    same = [
        np.array_equal(*pair)
        for pair in zip(loaded.get_weights(), model.get_weights(), strict=True)
    ]
    assert same == [not weight.trainable for weight in model.weights] and sum(same) == 16 + 4


@pytest.mark.slow
@no_warnings
@every_model
def test_a_quantized_model_is_near_its_original_and_reloads(make, x, tmp_path):
    model = make()
    before = model(x)
    assert_close(quantized(model)(x), before, 0.05)
    assert sum(weight.dtype == "int8" for weight in model.weights) > 6
    assert_close(reloaded(model, tmp_path)(x), model(x))


@pytest.mark.slow
def test_a_quantized_layer_reloads_inside_a_users_model(tmp_path):
    model = keras.Sequential([keras.Input((4, 8)), kt.EncoderLayer(8, 2)])
    x = np.random.default_rng(0).normal(size=(2, 4, 8))
    assert_close(reloaded(quantized(model), tmp_path)(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "language"])
def test_the_loss_of_a_quantized_model_is_that_of_its_logits(name):
    make, x = MODELS[name]
    model = quantized(make())
    model.compile(keras.optimizers.SGD(0.5))
    expected = paper.smoothed_loss(numpy(model(x)), Y, 0.1)[Y != 0].mean()
    losses = model.fit(x, Y, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
@no_warnings
def test_lora_trains_its_updates_alone_and_is_saved_merged(tmp_path):
    model = small_model()
    model.compile(keras.optimizers.Adam(0.05))
    model.train_on_batch(X, Y)
    old, values, before = model.weights, model.get_weights(), model(X)
    model.enable_lora(2)
    assert_close(model(X), before)
    losses = model.fit(X, Y, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert_close(old, values, 0)
    assert len(model.trainable_weights) == 2 * (3 * 4 + 2 * 2)
    assert_close(reloaded(model, tmp_path)(X), model(X))


def with_lora(model):
    model.compile()
    model.enable_lora(2)
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape) * 0.1)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("change", [pytest.param(quantized, marks=pytest.mark.slow), with_lora])
def test_a_changed_model_translates_saves_and_exports(change, trained, pairs, tmp_path):
    import ctranslate2

    translator, sides = kt.Translator.load(trained), list(zip(*pairs[:4], strict=True))
    before = translator.score(*sides, length_penalty=0)
    change(translator.model)
    scores = translator.score(*sides, length_penalty=0)
    assert scores != before
    translator.save(tmp_path / "model")
    assert kt.Translator.load(tmp_path / "model").score(*sides, length_penalty=0) == pytest.approx(
        scores, abs=1e-3
    )

    engine = ctranslate2.Translator(str(kt.export_ctranslate2(translator, tmp_path / "engine")))
    pieces = [[*map(translator.tokenizer.pieces, translator.tokenizer.encode(s))] for s in sides]
    found = [sum(result.log_probs) for result in engine.score_batch(*pieces)]
    assert found == pytest.approx(scores, abs=0.3 if change is quantized else 1e-3)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        loaded = tf.saved_model.load(kt.export_saved_model(translator, tmp_path / "served"))
        texts = loaded.serve(list(sides[0]))["translation"].numpy()
        assert [text.decode() for text in texts] == translator.translate(sides[0])


@pytest.mark.slow
def test_the_bleu_callback_sees_the_lora_updates(tokenizer, pairs):
    model, bleu = with_lora(small_model(400)), kt.callbacks.Bleu(pairs[:2], tokenizer)
    model.fit(X, Y, callbacks=[bleu], verbose=0)
    scores = kt.Translator(model, tokenizer).score(*zip(*pairs[:2], strict=True), length_penalty=0)
    tokens = sum(len(row) + 1 for row in tokenizer.encode([target for _, target in pairs[:2]]))
    assert np.log(bleu.history[1].perplexity) == pytest.approx(-sum(scores) / tokens, rel=1e-4)


@pytest.mark.slow
def test_rematerialisation_changes_no_update_even_with_dropout():
    weights = []
    for mode in ("full", None):
        keras.utils.set_random_seed(0)
        with keras.RematScope(mode):
            model = small_model(dropout=0.3, attention_dropout=0.2)
        model.compile(keras.optimizers.SGD(0.5))
        model.fit(X, Y, epochs=2, shuffle=False, verbose=0)
        weights.append([model.get_weights(), model(X), model.attention_scores(X)])
    assert_close(*weights)


def test_class_weights_are_refused_with_the_remedy():
    model = small_model()
    model.compile()
    for method in (model.fit, model.train_on_batch):
        with pytest.raises(kt.InputError, match="`class_weight`.*`sample_weight`"):
            method(X, Y, class_weight={4: 2.0})


def test_a_loss_of_ones_own_warns_of_the_options_that_it_replaces():
    with pytest.warns(UserWarning, match="`consistency_weight` is ignored"):
        small_model().compile(loss="mse", consistency_weight=1.0)


@pytest.mark.slow
def test_early_stopping_knows_that_higher_accuracy_is_better():
    model, stopping = small_model(), keras.callbacks.EarlyStopping("val_token_accuracy", patience=9)
    model.compile(keras.optimizers.Adam(0.05))
    history = model.fit(X, Y, epochs=5, validation_data=(X, Y), callbacks=[stopping], verbose=0)
    accuracies = history.history["val_token_accuracy"]
    assert stopping.best == max(accuracies) > min(accuracies)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow gives a ragged tensor")
def test_predict_on_batches_of_different_lengths_names_the_way():
    batches = ((dict.fromkeys(X, Y[:, :length]),) for length in (4, 4, 3))
    with pytest.raises(kt.InputError, match="predict_on_batch"):
        small_model().predict(batches, verbose=0)


@pytest.mark.skipif(BACKEND != "torch", reason="Only PyTorch records gradients unasked")
def test_search_keeps_no_gradients():
    model = small_model()
    assert not model.search(Y, max_extra_tokens=1).scores.requires_grad
    found = kt.greedy_search(
        model.call_with_cache, Y[:, :1], model.init_cache(Y, 2), max_new_tokens=2
    )
    assert not found.scores.requires_grad


def test_lora_after_compile_keeps_a_loss_and_a_metric_that_keras_cannot_store():
    def doubled(targets, logits):
        return 2 * keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)

    model, (x, y) = small_model(), token_batch()
    model.compile(keras.optimizers.SGD(0.1), doubled, metrics=[doubled], run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    expected = numpy(doubled(y, model(x)))[y != 0].mean()
    model.enable_lora(2)
    logs = model.train_on_batch(x, y, return_dict=True)
    assert_close([logs["loss"], logs["doubled"]], [expected, expected])
    assert model.loss is doubled and model.test_on_batch(x, y)[0] < expected


def test_lora_is_refused_before_any_change_if_the_optimizer_cannot_be_copied():
    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1

    model = small_model()
    model.compile(keras.optimizers.SGD(Constant()))
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(kt.InputError, match="LoRA needs a fresh optimizer"):
        model.enable_lora(2)
    assert not model.non_trainable_weights
    model.compile(keras.optimizers.SGD(Constant()))
    model.enable_lora(2)
    assert all("lora" in weight.name for weight in model.trainable_weights)


def test_only_a_resized_vocabulary_grows_a_weight():
    with pytest.raises(ValueError, match="shape"):
        copy_weights(small_model(20), small_model(24))
