"""What every layer owes to the Keras models that it is put into."""

import functools
import json
import shutil

import keras
import numpy as np
import pytest
from helpers import assert_close, needs_tensorflow, normal, numpy, randomize, run_program

import keras_transformer as kt

BLOCK = {"intermediate_dim": 12, "num_heads": 2, "dropout": 0.1}
LLAMA = {"norm": "rms", "gated": True, "use_bias": False, "num_key_value_heads": 1}
LLAMA |= {"activation": "gelu_tanh", "positions": "rotary", "rotary_pairing": "adjacent"}
# Name: class, arguments, and how many sequences it takes.
LAYERS = {
    "attention": (kt.MultiHeadAttention, {"num_heads": 2, "key_dim": 4, "dropout": 0.1}, 2),
    "sinusoids": (kt.PositionalEncoding, {"max_wavelength": 100}, 1),
    "learned": (kt.LearnedPositionalEncoding, {"max_length": 16}, 1),
    "feed_forward": (kt.FeedForward, {"intermediate_dim": 12, "activation": "gelu"}, 1),
    "encoder": (kt.EncoderLayer, BLOCK | {"attention_dropout": 0.1}, 1),
    "decoder": (kt.DecoderLayer, BLOCK | {"normalize_first": True}, 2),
    "gpt": (kt.DecoderLayer, BLOCK | {"positions": "rotary"}, 1),
    "blockwise": (kt.EncoderLayer, BLOCK | {"positions": "alibi", "attention_block_size": 3}, 1),
    "xla": (kt.EncoderLayer, BLOCK | {"attention_dropout": 0.1, "use_xla": True}, 1),
    "llama": (kt.DecoderLayer, BLOCK | LLAMA, 1),
    "windowed": (kt.DecoderLayer, BLOCK | {"attention_window": 2}, 1),
}
IDS = np.array([[3, 4, 5, 6, 7], [8, 9, 0, 0, 0]], "int32")
PADDED_IDS = np.pad(IDS, [(0, 1), (0, 3)])
every_layer = pytest.mark.parametrize("name", LAYERS)
# The costly checks take these few, which hold every sublayer, and leave the rest to `slow`.
QUICK = ("sinusoids", "learned", "decoder", "xla", "llama")
a_few_layers_quickly = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LAYERS]
)


class Stack(keras.Model):
    """Two of a layer behind a masking embedding, as a subclassed model."""

    def __init__(self, name, dtype=None):
        super().__init__(dtype=dtype)
        kind, arguments, self.sequences = LAYERS[name]
        self.embedding = keras.layers.Embedding(10, 8, mask_zero=True, dtype=dtype)
        self.blocks = [kind(**arguments, dtype=dtype) for _ in range(2)]

    def call(self, ids):
        x = embedded = self.embedding(ids)
        for block in self.blocks:
            x = block(*[x, embedded][: self.sequences])
        return x


def functional(name, dtype=None):
    """A model of unknown batch and length, whose pooling needs the mask to arrive."""
    ids = keras.Input((None,), dtype="int32")
    pooled = keras.layers.GlobalAveragePooling1D(dtype="float32")(Stack(name, dtype).call(ids))
    return randomize(keras.Model(ids, pooled))


@functools.cache
def in_float32(name):
    return numpy(functional(name)(IDS))


@pytest.mark.matrix
@a_few_layers_quickly
def test_masks_pass_through_functional_subclassed_and_sequential_models(name):
    stack = Stack(name)
    stack(IDS)
    expected = numpy(randomize(stack)(IDS))
    assert_close(numpy(stack(PADDED_IDS))[:2, :5][IDS > 0], expected[IDS > 0])
    means = (expected * (IDS > 0)[..., None]).sum(1) / (IDS > 0).sum(1, keepdims=True)
    assert_close(functional(name)(PADDED_IDS[:2]), means)
    if stack.sequences == 1:
        layers = [stack.embedding, *stack.blocks, keras.layers.GlobalAveragePooling1D()]
        assert_close(keras.Sequential(layers)(PADDED_IDS[:2]), means)


@pytest.mark.matrix
@a_few_layers_quickly
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_compiled_calls_equal_eager_ones(name, jit_compile):
    model = functional(name)
    model.compile(jit_compile=jit_compile and keras.backend.backend() != "torch")
    assert_close(model.predict_on_batch(PADDED_IDS)[:2], in_float32(name))


@pytest.mark.matrix
@a_few_layers_quickly
@pytest.mark.parametrize(
    ("dtype", "jit_compile"),
    [
        ("mixed_float16", False),
        pytest.param("mixed_bfloat16", False, marks=pytest.mark.slow),
        pytest.param("float32", True, marks=pytest.mark.slow),
    ],
)
def test_trains(name, dtype, jit_compile):
    model = functional(name, dtype)
    model.compile(
        keras.optimizers.SGD(0.1),
        "mse",
        jit_compile=jit_compile and keras.backend.backend() != "torch",
    )
    wanted = np.ones((2, 8))
    before = np.mean((numpy(model(IDS)) - wanted) ** 2)
    for _ in range(5):
        model.train_on_batch(IDS, wanted)
    assert np.mean((numpy(model(IDS)) - wanted) ** 2) < before


@pytest.mark.matrix
@a_few_layers_quickly
@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_is_near_float32(name, dtype):
    assert keras.backend.standardize_dtype(Stack(name, dtype)(IDS).dtype) == dtype[6:]
    assert_close(functional(name, dtype)(IDS), in_float32(name), 0.05)


@pytest.mark.matrix
@every_layer
def test_config_rebuilds_the_layer(name):
    kind, arguments, sequences = LAYERS[name]
    layer, inputs = kind(**arguments), [normal(2, 5, 8)] * sequences
    copy = kind.from_config(json.loads(json.dumps(layer.get_config())))
    assert arguments.items() <= copy.get_config().items()
    layer(*inputs), copy(*inputs)
    copy.set_weights(randomize(layer).get_weights())
    assert_close(copy(*inputs), layer(*inputs))
    assert copy.compute_output_shape(*[(None, 5, 8)] * sequences) == (None, 5, 8)


@pytest.mark.matrix
@every_layer
def test_summaries_give_shapes(name, capsys):
    stack = Stack(name)
    stack(IDS)
    stack.summary()
    assert capsys.readouterr().out.count("(2, 5, 8)") == 3
    functional(name).summary()
    assert capsys.readouterr().out.count("(None, None, 8)") == 3


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@every_layer
def test_plots_give_shapes(name):
    graph = keras.utils.model_to_dot(functional(name), show_shapes=True)
    assert graph.to_string().count("Output shape: <b>(None, None, 8)") == 3


@every_layer
def test_a_layer_made_frozen_is_frozen_throughout(name):
    kind, arguments, sequences = LAYERS[name]
    inputs = keras.Input((5, 8))
    model = keras.Model(inputs, kind(**arguments, trainable=False)(*[inputs] * sequences))
    assert not model.trainable_weights


@pytest.mark.slow
def test_keras_files_load_in_a_new_process(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    expected = {}
    for name in LAYERS:
        functional(name).save(tmp_path / f"{name}.keras")
        expected[name] = in_float32(name)
    run_program("load_keras_files.py", tmp_path)
    assert_close(dict(np.load(tmp_path / "outputs.npz")), expected)


@pytest.mark.matrix
@needs_tensorflow
@a_few_layers_quickly
def test_exports_as_a_saved_model(name, tmp_path):
    import tensorflow as tf

    model = functional(name)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(PADDED_IDS)[:2], in_float32(name))
    assert b"Xla" not in (tmp_path / "saved_model.pb").read_bytes()
