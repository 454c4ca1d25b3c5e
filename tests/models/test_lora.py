"""LoRA computes x W + s (x A) B on the chosen projections, and Keras stores and quantizes it."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, normal, numpy, small_language_model, small_model

import keras_transformer as kt
from keras_transformer.layers.projection import project
from keras_transformer.layers.sublayers import lora_layers
from keras_transformer.models.copies import portable_copy
from keras_transformer.models.lora import use_keras_lora

IDS = np.random.default_rng(0).integers(4, 20, (2, 6))
LLAMA = {"gated": True, "num_key_value_heads": 1, "positions": "rotary", "dropout": 0.0}


def with_updates(model, *arguments):
    model.enable_lora(*arguments)
    for number, weight in enumerate(model.trainable_weights):
        weight.assign(0.2 * normal(*weight.shape, seed=number))
    return model


def test_each_projection_follows_the_formula_with_pefts_shapes():
    model = with_updates(small_language_model(**LLAMA), 3, 5)
    assert len(lora_layers(model)) == 7
    for layer in lora_layers(model).values():
        kernel, bias, down, up = layer.get_weights()
        axes = 2 if layer.name == "attention_output" else 1
        x = normal(2, 5, *kernel.shape[:axes])
        rows = x.reshape(10, -1)
        down, kernel = down.reshape(rows.shape[1], 3), kernel.reshape(rows.shape[1], -1)
        assert up.shape == (3, kernel.shape[1])
        expected = rows @ kernel + bias.ravel() + 5 / 3 * (rows @ down) @ up
        for found in (project(layer, keras.ops.convert_to_tensor(x), axes), layer(x)):
            assert_close(numpy(found).reshape(10, -1), expected, 1e-4)


def test_targets_are_our_names_parts_of_paths_or_pefts_names():
    def adapted(targets):
        model = small_model()
        model.enable_lora(2, targets=targets)
        return {path.split(".", 2)[2].removesuffix("_dense") for path in lora_layers(model)}

    assert adapted("cross_attention.query") == {"cross_attention.query"}
    assert adapted(["v_proj", "fc2"]) == {
        *("self_attention.value", "cross_attention.value", "feed_forward.output")
    }
    model = small_model()
    for wrong in (["query", "lm_head"], ["gate_proj"], []):
        with pytest.raises(kt.InputError, match="`targets`.*query, key, value, attention_output"):
            model.enable_lora(2, targets=wrong)
    assert not model.non_trainable_weights


@pytest.mark.skipif(BACKEND != "tensorflow", reason="It reads TensorFlow's graph.")
def test_nothing_in_a_step_has_the_shape_of_a_frozen_kernel_but_that_kernel():
    import tensorflow as tf

    model = small_language_model(**LLAMA | {"intermediate_dim": 23})
    model.enable_lora(2)

    @tf.function(autograph=False)
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(IDS, training=True))
        return tape.gradient(loss, [weight.value for weight in model.trainable_weights])

    needed, waiting = set(), [each.op for each in gradients.get_concrete_function().outputs]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [each.op for each in op.inputs]
    shapes = ([16, 23], [23, 16])
    kinds = {op.type for op in needed if op.outputs[0].shape.as_list() in shapes}
    assert kinds == {"ReadVariableOp", "Reshape"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_files_and_copies_are_merged_and_decoding_sees_the_updates(tmp_path):
    model = with_updates(small_language_model(**LLAMA), 2, 3)
    expected, plain, again = model(IDS), *(small_language_model(**LLAMA) for _ in range(2))
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    for other in (plain, with_updates(again, 2)):
        other.load_weights(tmp_path / "model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for other in (plain, again, loaded, portable_copy(model)):
        assert_close(other(IDS), expected, 1e-4)
    assert_close(*(each.generate(IDS, max_new_tokens=4) for each in (model, loaded)), 0)
    with pytest.raises(kt.InputError, match="`load_weights` merges"):
        kt.save_adapter(again, tmp_path / "adapter")
    assert all(numpy(down).any() for down in again.trainable_weights[::2])  # It can learn on.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*do not support quantization")
@pytest.mark.parametrize("is_first", [True, False])
def test_a_quantized_base_keeps_its_updates_also_in_a_file(is_first, tmp_path):
    exact, model = (small_language_model(**LLAMA) for _ in range(2))
    model.set_weights(exact.get_weights())
    before = numpy(exact(IDS))
    if is_first:
        model.quantize("int8")
    expected = numpy(with_updates(exact, 2, 10)(IDS))
    with_updates(model, 2, 10)
    if not is_first:
        model.quantize("int8")
    assert all(layer.quantization_mode for layer in lora_layers(model).values())
    model.save(tmp_path / "model.keras")
    for other in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert np.abs(numpy(other(IDS)) - expected).mean() < np.abs(before - expected).mean() / 10


@pytest.mark.slow
def test_a_bfloat16_base_stays_so_while_float32_factors_learn():
    model = small_language_model(**LLAMA, dtype="bfloat16")
    base, values = model.weights, model.get_weights()
    model.enable_lora(4)
    model.compile(keras.optimizers.Adam(0.02), label_smoothing=0.0)
    losses = model.fit(IDS[:, :-1], IDS[:, 1:], epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]
    assert {weight.dtype for weight in model.trainable_weights} == {"float32"}
    assert {weight.dtype for weight in base} == {"bfloat16"}
    assert all(map(np.array_equal, map(keras.ops.convert_to_numpy, base), values))


@pytest.mark.slow
def test_a_checkpoint_has_only_what_trains_and_knows_its_base(tmp_path):
    def compiled(seed, change=lambda model: None):
        keras.utils.set_random_seed(seed)
        model = kt.LanguageModel(20, num_layers=1, hidden_dim=16, intermediate_dim=8, dropout=0.1)
        model.enable_lora(2)
        change(model)
        model.compile(keras.optimizers.Adam(0.02))
        return model

    for name, change in (("ours", lambda model: None), ("keras", use_keras_lora)):
        model, checkpoints = compiled(0, change), kt.callbacks.Checkpoints(tmp_path / name, 1)
        model.fit(IDS, IDS, epochs=2, callbacks=[checkpoints], verbose=0)
        stored = np.load(tmp_path / name / "step-00000002.npz")
        expected = model.trainable_weights if name == "ours" else model.weights
        assert sum(key.startswith("weights/") for key in stored) == len(expected)
        assert checkpoints.restore(again := compiled(0)) == 2
        assert_close(again(IDS, training=True), model(IDS, training=True), 0)
        trained = model.trainable_weights  # The optimizer and the step know only these.
        checkpoints.restore(model)
        assert list(map(id, model.trainable_weights)) == list(map(id, trained))
    with pytest.raises(kt.InputError, match="frozen weights are not those"):
        kt.callbacks.Checkpoints(tmp_path / "ours").restore(compiled(1))
