"""The forms that a search of one row takes, and large models, against the plain ones."""

import keras
import numpy as np
import pytest
from generators import SIZE, chat_tokenizer
from helpers import assert_close, small_language_model

import keras_transformer as kt
from keras_transformer.backend import hardware, tensors
from keras_transformer.layers.relative_positions import Rotary
from keras_transformer.tasks import model_folder


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("shape", [(600, 512), (600, 515), (601, 512), (4099, 512), (7, 8)])
def test_each_form_of_a_product_is_numpys(rows, shape):
    left, table = normal(rows, shape[1]), normal(*shape)
    x, entries, kernel = map(keras.ops.convert_to_tensor, (left, table, table.T.copy()))
    assert_close(tensors.matrix_product(x, kernel), left @ table.T, 1e-3)
    assert_close(tensors.times_transposed(x, entries), left @ table.T, 1e-3)


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_one_position_turns_as_it_does_among_several(pairing):
    rotary, heads = Rotary(8, 100.0, pairing), keras.ops.convert_to_tensor(normal(2, 4, 3, 8))
    alone, each = (rotary.rotate(heads, np.full((1, count), 7)) for count in (1, 3))
    assert_close(alone, each, 1e-5)


def test_a_large_bfloat16_weight_is_assigned_whole(monkeypatch):
    monkeypatch.setattr(hardware, "_VALUES_A_PART", 100)
    variable, values = (
        keras.Variable("zeros", (33, 8), "bfloat16"),
        np.arange(264).reshape(33, 8) % 99,
    )
    hardware.assign(variable, values.astype("bfloat16"))
    assert_close(keras.ops.cast(variable, "float32"), values, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*do not support quantization")
@pytest.mark.parametrize("kind", ["int8", "mixed_bfloat16"])
def test_one_row_and_drafts_in_other_types(kind):
    model = small_language_model(SIZE, positions="rotary", dtype=None if kind == "int8" else kind)
    if kind == "int8":
        model.quantize(kind)
    generator = kt.Generator(model, chat_tokenizer(), max_new_tokens=8)
    in_a_batch, _ = generator.generate(["a a a a a a"] * 2)
    assert generator.generate(["a a a a a a"], draft="prompt") == [in_a_batch]


@pytest.mark.parametrize("tie_embeddings", [True, False])
def test_a_large_folder_opens_with_the_same_weights(tie_embeddings, tmp_path, monkeypatch):
    model = small_language_model(SIZE, tie_embeddings=tie_embeddings, positions="learned")
    kt.Generator(model, chat_tokenizer()).save(tmp_path / "model")
    monkeypatch.setattr(model_folder, "_LARGE", 0)
    monkeypatch.setattr(hardware, "_VALUES_A_PART", 100)
    monkeypatch.setattr(keras.saving, "load_model", None)
    assert_close(kt.load(tmp_path / "model").model.get_weights(), model.get_weights(), 0)

    file = tmp_path / "model/model.keras"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(kt.InputError, match="damaged"):
        kt.load(tmp_path / "model")
