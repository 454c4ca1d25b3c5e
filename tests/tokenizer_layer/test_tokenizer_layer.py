"""`TokenizerLayer`, against the Python tokenizers and models that are given their ids."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from helpers import (
    ROOT,
    SMALL_MODEL,
    assert_close,
    needs_tensorflow,
    numpy,
    own_tokenizer,
    randomize,
    run,
    run_program,
)
from serving import hexed, served
from small_tokenizers import KINDS, SENTENCES, random_texts, real_texts, small_tokenizer, wrapped

import keras_transformer as kt
from keras_transformer.tokenizers.pieces import renumbered
from keras_transformer.tokenizers.vocabulary import SpecialIds

pytestmark = [needs_tensorflow, pytest.mark.filterwarnings("error:The model ignores")]
TEXTS = [*SENTENCES, "", " \u2003", "a [SEP] </s> <s> <pad> <mask>"]
FIXTURE = ROOT / "tests/fixtures/tokenizer-layer-v1"


def like_marian():
    """With a language tag, an added token, and a piece that only the other language has."""
    plain = own_tokenizer(SENTENCES, vocab_size=140, model_type="bpe")
    pieces = [*plain.pieces(range(plain.vocabulary_size)), "<pad>", ">>de<<", "ã", "ovr"]
    pad = len(pieces) - 4
    special = SpecialIds(pad, plain.special_ids.unknown, pad, plain.special_ids.end)
    return kt.Tokenizer(renumbered(plain.model_proto, pieces, special, {"<s>"}, {"ovr"}))


def expected_inputs(python, *sides, max_length=None):
    rows = python.tokenize(*sides, max_length=max_length)

    def padded(lists, value):
        return keras.utils.pad_sequences(lists, padding="post", value=value)

    inputs = {"token_ids": padded([row.ids for row in rows], python.special_ids.pad)}
    inputs["padding_mask"] = padded([[1] * len(row.ids) for row in rows], 0).astype(bool)
    if sides[1:]:
        inputs["segment_ids"] = padded([row.segments for row in rows], 0)
    return inputs


def as_lists(tokens):
    return {name: np.array(values).tolist() for name, values in tokens.items()}


def classifier(python, **options):
    options = SMALL_MODEL | {"dropout": 0.0, "pad_token_id": python.special_ids.pad} | options
    return kt.SequenceClassifier(
        kt.EncoderModel(python.vocabulary_size, **options), 2, head_dropout=0.0
    )


def text_model(layer, inner):
    text = keras.Input((), dtype="string", name="text")
    return keras.Model(text, inner(layer(text)))


@pytest.fixture(scope="module")
def layer():
    return kt.TokenizerLayer(small_tokenizer("wordpiece"), 12)


@pytest.mark.matrix
@pytest.mark.parametrize("max_length", [None, 9])
@pytest.mark.parametrize("kind", [*KINDS, "ours", "marian"])
def test_texts_and_pairs_get_pythons_tokens(kind, max_length, tokenizer):
    others = {"ours": lambda: tokenizer, "marian": like_marian}
    python = others[kind]() if kind in others else small_tokenizer(kind)
    layer = kt.TokenizerLayer(python, max_length)
    texts = [*TEXTS, ">>de<<The ã hovrs", *random_texts(200), *real_texts()[::10]]
    for sides in ([texts], [texts, texts[::-1]]):
        assert as_lists(layer(*sides)) == as_lists(
            expected_inputs(python, *sides, max_length=max_length)
        )


def test_sentencepiece_tokenizes_as_it_encodes_and_its_offsets_skip_added_spaces():
    python, text = like_marian(), ">>de<<The ã hovrs"
    (tokens,), (ids,) = python.tokenize([text]), python.encode([text])
    assert tokens.ids[:-1] == ids and python.special_ids.unknown not in ids
    parts = [text[start:end] for start, end in tokens.offsets]
    assert "".join(parts) == text and {">>de<<", "ovr", "ã"} <= set(parts)


def test_every_form_of_input_gives_the_same_tokens(layer):
    expected = as_lists(expected_inputs(layer.tokenizer, TEXTS, max_length=12))
    column = np.array(TEXTS, object)[:, None]
    for texts in (tuple(TEXTS), np.array(TEXTS), column, column.tolist(), tf.constant(column)):
        assert as_lists(layer(texts)) == expected
    data = tf.data.Dataset.from_tensor_slices(TEXTS)
    for batches in (data.batch(99).map(layer), data.map(layer).padded_batch(99)):
        assert as_lists(next(iter(batches))) == expected

    sides = (TEXTS[:2], TEXTS[2:4])
    expected = as_lists(expected_inputs(layer.tokenizer, *sides, max_length=12))
    assert as_lists(layer(sides)) == as_lists(layer(list(map(np.array, sides)))) == expected
    data = tf.data.Dataset.from_tensor_slices(sides)
    assert as_lists(next(iter(data.map(layer).padded_batch(2)))) == expected


def test_broken_text_counts_as_the_replacement_character(tokenizer):
    found = kt.TokenizerLayer(tokenizer)([b"a \xff", "a \ud83d"])
    assert as_lists(found) == as_lists(expected_inputs(tokenizer, ["a \ufffd"] * 2))


def test_rows_are_padded_to_a_fixed_length_or_to_one_column():
    python = wrapped(small_tokenizer("bpe").library)
    bare = tokenizers.Tokenizer.from_str(python.library.to_str())
    bare.post_processor = tokenizers.processors.ByteLevel()  # GPT-2's adds no special tokens.
    assert as_lists(kt.TokenizerLayer(wrapped(bare))([""]))["padding_mask"] == [[False]]
    fixed = kt.TokenizerLayer(python, 7, pad_to_max_length=True)
    assert as_lists(fixed([""]))["padding_mask"] == [[True] * 2 + [False] * 5]
    assert fixed([])["token_ids"].shape == (0, 7)
    assert fixed(keras.Input((1,), dtype="string"))["token_ids"].shape == (None, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "holds 1"),
        ((["a", None],), "holds None"),
        ((keras.Input(()),), "dtype float32"),
        (([("a", "b"), ("c", "d")],), r"layer\(texts, pairs\)"),
        ((["a", "b"], ["c"]), "as many rows"),
        (({"text": ["a"]},), "is a dict"),
    ],
)
def test_bad_input_is_refused(arguments, message, layer):
    with pytest.raises(kt.InputError, match=message):
        layer(*arguments)


def test_what_cannot_work_is_refused_when_the_layer_is_made():
    python = small_tokenizer("bpe")
    library = tokenizers.Tokenizer.from_str(python.library.to_str())
    library.pre_tokenizer = tokenizers.pre_tokenizers.UnicodeScripts()
    for arguments, message in [
        ((wrapped(library),), "pre-tokenizer 'UnicodeScripts'"),
        ((library,), r"from_pretrained\(name\).tokenizer"),
        ((python, 2), "no room"),
    ]:
        with pytest.raises(kt.InputError, match=message):
            kt.TokenizerLayer(*arguments)


def test_a_language_model_takes_the_tokens_as_they_are(tokenizer):
    model = randomize(kt.LanguageModel(tokenizer.vocabulary_size, **SMALL_MODEL))
    logits = numpy(model(kt.TokenizerLayer(tokenizer)(TEXTS[:2])))
    for row, tokens in zip(logits, tokenizer.tokenize(TEXTS[:2]), strict=True):
        assert_close(row[: len(tokens.ids)], model(np.array([tokens.ids]))[0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_fit_on_two_replicas_gives_one_devices_update_from_ids(policy, request):
    keras.config.set_dtype_policy(policy)
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    python, texts, labels = small_tokenizer("wordpiece"), SENTENCES, np.array([0, 1, 1, 0, 1])
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with strategy.scope():
        model = text_model(kt.TokenizerLayer(python, 12), randomize(classifier(python)))
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
    alone = classifier(python)
    alone.set_weights(model.get_weights())
    alone.compile(keras.optimizers.SGD(0.1), loss)
    ids = expected_inputs(python, texts, max_length=12)
    tolerance = 1e-4 if policy == "float32" else 0.05

    data = tf.data.Dataset.from_tensor_slices((texts, labels))
    model.fit(data.take(4).batch(4), validation_data=data.batch(4), shuffle=False, verbose=0)
    alone.train_on_batch({name: rows[:4] for name, rows in ids.items()}, labels[:4])
    assert_close(model.get_weights(), alone.get_weights(), tolerance)
    # The last batch has one row, which leaves the second replica none.
    assert_close(model.predict(tf.constant(texts), 4, verbose=0), alone(ids), tolerance)
    assert np.isfinite(model.fit(data.batch(4), shuffle=False, verbose=0).history["loss"]).all()
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


def test_a_sequential_model_needs_no_input_and_is_kept_from_xla(layer):
    inner = randomize(classifier(layer.tokenizer))
    model = keras.Sequential([layer, inner])
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)
    expected = inner(expected_inputs(layer.tokenizer, TEXTS, max_length=12))
    assert_close(model.predict(np.array(TEXTS, object), verbose=0), expected)


@pytest.mark.slow
def test_a_keras_file_holds_the_tokenizer_and_the_import_does_not_load_it(tokenizer, tmp_path):
    model = text_model(kt.TokenizerLayer(tokenizer, 9), randomize(classifier(tokenizer)))
    model.save(tmp_path / "model.keras")
    program = f"""
import sys, keras, keras_transformer, tensorflow as tf
assert not {{"tensorflow_text", "tokenizers", "sentencepiece"}} & sys.modules.keys()
print(keras.saving.load_model(sys.argv[1])(tf.constant({TEXTS!a})).numpy().tolist())
"""
    found = json.loads(run([sys.executable, "-c", program, tmp_path / "model.keras"]).stdout)
    assert_close(np.array(found), model(tf.constant(TEXTS)))


def test_a_stored_model_gives_the_ids_that_its_tokenizers_gave():
    model = keras.saving.load_model(FIXTURE / "model.keras")
    recorded = json.loads((FIXTURE / "outputs.json").read_bytes())
    found = model([tf.constant(recorded.pop(side)) for side in ("texts", "pairs")])
    assert {name: as_lists(tokens) for name, tokens in found.items()} == recorded


@pytest.mark.slow
def test_kerass_own_export_runs_in_a_session(tokenizer, tmp_path):
    requests, expected = [], []
    for number, python in enumerate([tokenizer, *map(small_tokenizer, KINDS)]):
        inner = randomize(classifier(python, use_xla=True))
        text_model(kt.TokenizerLayer(python), inner).export(tmp_path / str(number), verbose=False)
        requests.append((str(tmp_path / str(number)), "serving_default", {"text": hexed(TEXTS)}))
        expected.append(numpy(inner(expected_inputs(python, TEXTS))))
    assert_close([np.array(each["output_0"]) for each in served(*requests)], expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_backends_tokenize_in_tf_data(backend):
    result = run_program("text_on_another_backend.py", environment={"KERAS_BACKEND": backend})
    assert f"A model on {backend} cannot take strings" in result.stdout
