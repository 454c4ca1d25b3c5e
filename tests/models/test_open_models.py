"""Other sources than text, the states inside a model, and a vocabulary that grows."""

import keras
import numpy as np
import paper
import pytest
from helpers import (
    SMALL_MODEL,
    assert_close,
    length_mask,
    needs_tensorflow,
    normal,
    numpy,
    randomize,
    small_language_model,
    small_model,
    token_batch,
)

import keras_transformer as kt

REAL = length_mask([7, 3, 5], 7)
FRAMES = normal(3, 7, 5) * REAL[..., None]
X, Y = token_batch()
INPUTS = {"encoder_inputs": FRAMES, "decoder_token_ids": X["decoder_token_ids"]}
SIZES = SMALL_MODEL | {"dropout": 0.0}


def sensor_model(**options):
    embedder = keras.Sequential([keras.layers.Masking(), keras.layers.Dense(16)])
    model = kt.Transformer(20, source_embedder=embedder, **SIZES | options)
    model(INPUTS)
    return randomize(model)


@pytest.mark.slow
def test_a_source_embedder_takes_the_place_of_the_table():
    text = small_model(scale_embeddings=False)
    table = keras.layers.Embedding(20, 16, mask_zero=True)
    model = kt.Transformer(20, source_embedder=table, scale_embeddings=False, **SIZES)
    inputs = INPUTS | {"encoder_inputs": X["encoder_token_ids"]}
    model(inputs)
    model.set_weights([text.get_weights()[0], *text.get_weights()])
    assert_close(model(inputs), text(X))
    assert_close(model.search(X["encoder_token_ids"]), text.search(X["encoder_token_ids"]))


def test_a_row_is_the_same_alone_padded_and_from_the_cache():
    model = sensor_model()
    ids = X["decoder_token_ids"][1:2]
    alone = model({"encoder_inputs": FRAMES[1:2, :3], "decoder_token_ids": ids})
    assert_close(model(INPUTS)[1:2], alone)
    noisy = np.where(REAL[..., None], FRAMES, np.nan)
    assert_close(
        model(INPUTS | {"encoder_inputs": noisy, "encoder_padding_mask": REAL})[1:2], alone
    )
    assert_close(model.decode(X["decoder_token_ids"], model.encode(FRAMES))[1:2], alone)
    cache = model.init_cache(FRAMES, 4)
    assert_close(model.call_with_cache(X["decoder_token_ids"], cache, 0)[0][1:2], alone)
    assert_close(
        model.generate(FRAMES, max_new_tokens=5)[1:2],
        model.generate(FRAMES[1:2, :3], max_new_tokens=5),
    )


@pytest.mark.slow
def test_an_unbuilt_embedder_learns_in_fit_and_is_saved(tmp_path):
    """Each row's frames all point the same way, which names the token to write."""
    layers = [keras.layers.Dense(16), keras.layers.BatchNormalization(momentum=0.5)]
    model = kt.Transformer(20, source_embedder=keras.Sequential(layers), **SIZES)
    frames, targets = np.eye(4, dtype="f")[:, None].repeat(3, 1), [[n, 3] for n in range(4, 8)]
    late = np.array([[2, first] for first, _ in targets])
    model.compile(keras.optimizers.Adam(0.02))
    inputs = {"encoder_inputs": frames, "decoder_token_ids": late}
    model.fit(inputs, np.array(targets), epochs=40, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert numpy(loaded.generate(frames, max_new_tokens=2)).tolist() == targets
    assert np.abs(numpy(layers[1].moving_mean)).max() > 0.01


@pytest.mark.slow
@needs_tensorflow
def test_a_source_embedder_trains_on_two_replicas_and_exports(tmp_path):
    import tensorflow as tf

    from keras_transformer.training.strategy import choose_devices

    models = []
    for strategy in (tf.distribute.get_strategy(), choose_devices().strategy):
        with strategy.scope():
            models.append(sensor_model())
            models[-1].compile(keras.optimizers.SGD(1.0))
        models[-1].fit(INPUTS, Y, shuffle=False, verbose=0)
    assert_close(*(model.get_weights() for model in models))
    models[0].export(tmp_path, verbose=False)
    shorter = INPUTS | {"encoder_inputs": FRAMES[:, :4]}
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(shorter), models[0](shorter))


class Spy(keras.layers.Layer):
    """It is not registered with Keras."""

    def call(self, frames):
        self.seen = numpy(frames).tolist()
        return keras.ops.tile(frames, (1, 1, 16))


@needs_tensorflow
def test_an_embedder_gets_its_inputs_unrounded():
    model = kt.Transformer(
        20, source_embedder=Spy(dtype="float32"), dtype="mixed_bfloat16", **SIZES
    )
    model({"encoder_inputs": np.full((1, 1, 1), 1013.25), "decoder_token_ids": np.array([[2]])})
    assert model.source_embedder.seen == [[[1013.25]]]
    assert type(model.resize_vocabulary(21).source_embedder) is Spy


def test_lora_adapts_an_embedder_and_is_merged_into_a_copy():
    model = sensor_model()
    model.enable_lora(2)
    assert model.source_embedder.layers[1].lora_enabled
    expected = randomize(model)(INPUTS)
    assert_close(model.resize_vocabulary(22)(INPUTS)[..., :20], expected, 1e-4)
    with pytest.raises(kt.InputError, match="Call the model on a batch first"):
        kt.Transformer(20, source_embedder=keras.layers.Dense(16), **SIZES).enable_lora(2)


def test_one_of_our_models_as_the_embedder_says_what_it_takes():
    model = kt.Transformer(20, source_embedder=kt.ImageEncoder((4, 4, 3), 2, **SIZES), **SIZES)
    assert model.input_specs()["encoder_inputs"].shape == (None, 4, 4, 3)


def test_a_wrong_source_is_refused_by_name():
    with pytest.raises(kt.InputError, match=r"must give \(batch, length, 16\)"):
        kt.Transformer(20, source_embedder=keras.layers.Dense(8), **SIZES)(INPUTS)
    with pytest.raises(kt.InputError, match="encoder_inputs"):
        sensor_model()(X)
    with pytest.raises(kt.InputError, match="`source_embedder` must be a Layer"):
        kt.Transformer(20, source_embedder=np.abs)


def test_hidden_states_are_the_embeddings_and_each_layers_output():
    model = randomize(kt.EncoderModel(20, **SIZES | {"num_layers": 2}, num_segments=0))
    ids = X["encoder_token_ids"][:1]
    weights = iter(model.get_weights())
    expected = [next(weights)[ids] * 4 + paper.sinusoids(7, 16)]
    for _ in range(2):
        expected.append(paper.encoder_layer(weights, expected[-1], True, False))
    assert_close(model.hidden_states(ids), expected, 1e-4)
    assert_close(kt.TokenClassifier(model, 2).hidden_states(ids), expected, 1e-4)


MAKERS = {
    "translator": (small_model, X),
    "untied": (
        lambda: small_language_model(tie_embeddings=False, use_output_bias=True),
        X["decoder_token_ids"],
    ),
    "classifier": (
        lambda: randomize(kt.SequenceClassifier(kt.EncoderModel(20, **SIZES), 3)),
        X["encoder_token_ids"],
    ),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_larger_vocabulary_keeps_the_old_outputs(name, tmp_path):
    make, inputs = MAKERS[name]
    model = make()
    model.enable_lora(2)
    expected = numpy(randomize(model)(inputs))
    model.resize_vocabulary(23).save(tmp_path / "larger.keras")
    larger = keras.models.load_model(tmp_path / "larger.keras")
    found = numpy(larger(inputs))
    assert_close(found[..., :20], expected, 1e-4)
    assert_close(model(inputs), expected)
    assert np.isfinite(numpy(larger(keras.tree.map_structure(lambda ids: ids + 3, inputs)))).all()
    if name != "classifier":
        assert_close(found[..., 20:], expected.mean(-1, keepdims=True).repeat(3, -1), 0.02)
        assert len(np.unique(found[0, 0, 20:])) == 3
    with pytest.raises(kt.InputError, match="`size` must be a whole number of at least 20"):
        model.resize_vocabulary(19)
