"""What a stack lets vary: its embedder, and its options from layer to layer."""

import inspect

import keras
import numpy as np
import paper
import pytest
from helpers import (
    SMALL_MODEL,
    assert_close,
    needs_tensorflow,
    normal,
    numpy,
    randomize,
    small_language_model,
)
from keras import ops

import keras_transformer as kt
from keras_transformer.layers.relative_positions import Rotary
from keras_transformer.layers.sublayers import built
from keras_transformer.layers.weight_options import WeightOptions
from keras_transformer.models.embeddings import StackInput

IDS = np.array([[5, 6, 7, 8, 9, 4, 6]], "int32")
BY_LAYER = {"num_layers": 3, "positions": "rotary", "rotary_base": [1000, 10]}
BY_LAYER |= {"attention_window": [None, 2, 3]}


@pytest.fixture(scope="module")
def model():
    return small_language_model(**BY_LAYER, tie_embeddings=False, normalize_first=True)


def test_a_sequence_of_options_repeats_over_the_layers(model, tmp_path):
    x = numpy(model.token_embedding(IDS)) * 4
    for ours, base, window in zip(model.decoder_layers, (1000, 10, 1000), (7, 2, 3), strict=True):
        layer = kt.DecoderLayer(24, 2, positions="rotary", rotary_base=base, normalize_first=True)
        layer.build(x.shape)
        layer.set_weights(ours.get_weights())
        x = layer(x, decoder_attention_mask=np.arange(7)[:, None] - np.arange(7) < window)
    expected = model.token_embedding(model.decoder_norm(x), reverse=True)
    model.save(tmp_path / "model.keras")
    assert_close(model(IDS), expected)
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(IDS), expected)


def test_decoding_follows_each_layers_options(model):
    first, cache = model.call_with_cache(IDS[:, :6], model.init_cache(1), 0)
    last, _ = model.call_with_cache(IDS[:, 6:], cache, 6)
    assert_close(ops.concatenate([first, last], axis=1), model(IDS))


def test_rotary_angles_are_computed_once_for_each_base(model, monkeypatch):
    bases, frequencies = [], Rotary.frequencies
    monkeypatch.setattr(Rotary, "frequencies", lambda r: bases.append(r.base) or frequencies(r))
    model(IDS)
    model.call_with_cache(IDS, model.init_cache(1), 0)
    assert bases == [1000, 10] * 2


@pytest.mark.parametrize(
    "options", [{"rotary_base": []}, {"rotary_base": [10, -1]}, {"attention_window": [0]}], ids=str
)
def test_a_bad_sequence_of_options_is_refused(options):
    with pytest.raises(kt.InputError, match=f"`{next(iter(options))}`"):
        kt.EncoderModel(20, **SMALL_MODEL | {"num_layers": 2} | options)


@pytest.mark.parametrize("kind", [kt.Transformer, kt.LanguageModel, kt.EncoderModel])
def test_each_model_has_every_layer_option_and_the_same_defaults(kind):
    def defaults(kind):
        return {name: each.default for name, each in inspect.signature(kind).parameters.items()}

    ours, layers, transformers = defaults(kind), defaults(kt.EncoderLayer), defaults(kt.Transformer)
    own = {"intermediate_dim", "num_heads", "dropout", "positions", "skip_first_norm"}
    own |= {"seed", *WeightOptions.__annotations__}
    for name in layers.keys() - own:
        assert ours[name] == layers[name], name
    for name in ours.keys() & transformers.keys() - {"end_token_id"}:
        assert ours[name] == transformers[name], name


class PatchModel(kt.EncoderModel):
    def _build_embedder(self):
        self.patches = built(self, keras.layers.Conv2D(16, 2, strides=2), (None, 4, 4, 3))
        return lambda tokens: ops.reshape(self.patches(tokens.ids), (-1, 4, 16))

    def _tokens(self, inputs):
        return StackInput(inputs)


def test_another_embedder_takes_pixels():
    model, images = randomize(PatchModel(1, **SMALL_MODEL)), normal(2, 4, 4, 3)
    weights = iter(model.get_weights())
    patches = images.reshape(2, 2, 2, 2, 2, 3).swapaxes(2, 3).reshape(2, 4, 12)
    x = patches @ next(weights).reshape(12, 16) + next(weights) + paper.sinusoids(4, 16)
    assert_close(model(images), paper.encoder_layer(weights, x, True, False), 1e-4)


@pytest.mark.slow
@needs_tensorflow
def test_an_exported_encoder_takes_segments(tmp_path):
    import tensorflow as tf

    model = randomize(kt.EncoderModel(20, **SMALL_MODEL))
    model.export(tmp_path / "encoder", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "encoder")
    inputs = {"token_ids": IDS, "segment_ids": (IDS > 6).astype("int32")}
    assert_close(loaded.serve(IDS), model(IDS))
    assert_close(loaded.serve_with_segments(inputs), model(inputs))
    assert_close(loaded.signatures["serve_with_segments"](**inputs)["output_0"], model(inputs))
    assert_close(loaded.signatures["serving_default"](token_ids=IDS)["output_0"], model(IDS))
