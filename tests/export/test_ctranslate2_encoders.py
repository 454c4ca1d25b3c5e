"""The CTranslate2 exports of classifiers, taggers and embedders, against Python."""

import json

import numpy as np
import pytest
from helpers import ROOT, SMALL_MODEL, assert_close, output_without_keras, randomize
from small_tokenizers import SENTENCES, random_texts, small_tokenizer

import keras_transformer as kt
from keras_transformer.cli.loading import open_task
from keras_transformer.errors import TruncationWarning
from keras_transformer.layers.pooling import POOLINGS
from keras_transformer.tasks.encoder.ctranslate2_engine import HEAD_ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("ignore:Texts of more than")
TEXTS = [*SENTENCES, "", "[SEP]", "dogs " * 70, *random_texts(80)]
BERT = {"positions": "learned", "max_length": 24, "normalize_embeddings": True}


def encoder(**options):
    return kt.EncoderModel(400, **SMALL_MODEL | BERT | options)


def classifier_of(**head):
    model = randomize(kt.SequenceClassifier(encoder(), ["bad", "gut", "très bon"], **head))
    return kt.Classifier(model, small_tokenizer("wordpiece"))


def assert_same_predictions(found, expected, tolerance=1e-4):
    assert [each.label for each in found] == [each.label for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.scores == pytest.approx(theirs.scores, abs=tolerance)
        assert ours.logits == pytest.approx(theirs.logits, abs=tolerance)


@pytest.mark.parametrize(
    "head", [{"head_activation": "tanh"}, {"pooling": "mean", "problem_type": "multi_label"}]
)
def test_a_classifier_answers_as_in_python(head, tmp_path):
    classifier = classifier_of(**head)
    engine = kt.load(kt.export_ctranslate2(classifier, tmp_path))
    for sides in ([TEXTS], [TEXTS, TEXTS[::-1]], [[]]):
        assert_same_predictions(engine.classify(*sides), classifier.classify(*sides))
    with pytest.warns(TruncationWarning):
        engine.classify(["dogs " * 70])


@pytest.mark.parametrize(
    "options",
    [
        {"num_segments": 0, "add_bucketed_positions": True, "scale_embeddings": False},
        {"positions": "rotary", "normalize_first": True, "gated": True, "norm": "rms"},
        {"positions": "bucketed", "num_segments": 0},
    ],
    ids=str,
)
def test_an_embedder_answers_as_in_python(options, tmp_path):
    projections = [{"units": 6, "activation": "tanh", "use_bias": False}]
    model = kt.EmbeddingModel(
        encoder(**options),
        pooling=POOLINGS,
        projections=projections,
        normalize=True,
        truncate_dim=5,
    )
    embedder = kt.Embedder(randomize(model, 0.2), small_tokenizer("bpe"), prompt="query: ")
    engine = kt.load(kt.export_ctranslate2(embedder, tmp_path))
    assert_close(engine.embed(TEXTS), embedder.embed(TEXTS), 1e-4)
    assert engine.embed([]).shape == (0, 5)


def test_a_tagger_answers_as_in_python(tmp_path):
    model = randomize(kt.TokenClassifier(encoder(), ["O", "B-PER", "I-PER"]), 0.7)
    tagger = kt.Tagger(model, small_tokenizer("unigram"))
    engine = kt.load(kt.export_ctranslate2(tagger, tmp_path))
    found, expected = (sum(each.tag(TEXTS), []) for each in (engine, tagger))
    assert type(engine) is kt.Tagger and len(expected) > 20
    assert [each[:4] for each in found] == [each[:4] for each in expected]
    assert [each.score for each in found] == pytest.approx([a.score for a in expected], abs=1e-4)


def test_a_named_prompt_may_stay_out_of_the_pooling(tmp_path):
    model = randomize(kt.EmbeddingModel(encoder(), pooling=("first", "mean")), 0.2)
    options = {"prompts": {"query": "two dogs: "}, "include_prompt": False}
    embedder = kt.Embedder(model, small_tokenizer("wordpiece"), **options)
    engine = kt.load(kt.export_ctranslate2(embedder, tmp_path, probes=()))
    assert_close(engine.embed(TEXTS, "query"), embedder.embed(TEXTS, "query"), 1e-4)


@pytest.mark.parametrize("quantization", ["float32", "int8"])
def test_an_export_that_answers_otherwise_is_not_kept(quantization, tmp_path, monkeypatch):
    monkeypatch.setitem(HEAD_ACTIVATIONS, "tanh", np.sin)
    with pytest.raises(kt.InputError, match="not kept. Its logits for 'A man"):
        kt.export_ctranslate2(
            classifier_of(head_activation="tanh"), tmp_path / "out", quantization=quantization
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: kt.SequenceClassifier(encoder(), 2, head_norm=True), "head_norm"),
        (lambda: kt.SequenceClassifier(encoder(), 2, head_activation="gelu"), "a head with gelu"),
        (lambda: kt.SequenceClassifier(encoder(attention_window=3), 2), "attention_window=3"),
        (lambda: kt.SequenceClassifier(encoder(add_bucketed_positions=True), 2), "segments"),
    ],
)
def test_what_the_engine_cannot_express_is_named(model, message, tmp_path):
    with pytest.raises(kt.InputError, match=message):
        kt.export_ctranslate2(kt.Classifier(model(), small_tokenizer("bpe")), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_damaged_head_and_another_task_are_refused(tmp_path):
    folder = kt.export_ctranslate2(classifier_of(), tmp_path, quantization="int8")
    with pytest.raises(kt.InputError, match="keras-transformer classify"):
        open_task(folder, "embed", allows_lanes=False)
    (folder / "head.npz").write_bytes(b"")
    with pytest.raises(kt.InputError, match="head.npz.* damaged"):
        kt.load(folder)


@pytest.mark.parametrize(("task", "output"), [("classify", "logits"), ("embed", "embedding")])
def test_the_command_runs_a_stored_export_without_keras(task, output):
    folder = ROOT / f"tests/fixtures/ctranslate2-{task}-v2"
    recorded = json.loads(folder.with_suffix(".json").read_text())
    printed = output_without_keras(task, folder, text="\n".join(recorded))
    found = [json.loads(line)[output] for line in printed.splitlines()]
    assert_close(np.array(found), np.array(list(recorded.values())), 1e-4)


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_published_embedders_in_float32_and_int8(name, tmp_path):
    embedder = kt.Embedder.from_pretrained(f"sentence-transformers/{name}")
    exact, small = (
        kt.load(kt.export_ctranslate2(embedder, tmp_path / kind, quantization=kind))
        for kind in ("float32", "int8")
    )
    expected = embedder.embed(SENTENCES)
    assert_close(exact.embed(SENTENCES), expected, 1e-4)
    assert (small.embed(SENTENCES) * expected).sum(axis=1).min() > 0.95


@pytest.mark.slow
@pytest.mark.downloads
def test_a_published_reranker_scores_pairs_as_in_python(tmp_path):
    reranker = kt.Classifier.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    engine = kt.load(kt.export_ctranslate2(reranker, tmp_path))
    sides = SENTENCES, SENTENCES[::-1]
    assert_same_predictions(engine.classify(*sides), reranker.classify(*sides), 1e-3)


@pytest.mark.slow
def test_a_quantized_model_is_exported_without_probes(tmp_path):
    classifier = classifier_of()
    expected = classifier.classify(SENTENCES)
    classifier.model.quantize("int8")
    with pytest.raises(kt.InputError, match="`probes` cannot check a quantized model"):
        kt.export_ctranslate2(classifier, tmp_path, probes=["dogs"])
    found = kt.load(kt.export_ctranslate2(classifier, tmp_path)).classify(SENTENCES)
    assert_close([each.logits for each in found], [each.logits for each in expected], 0.1)


def test_a_classifier_that_cannot_read_pairs_is_exported(tmp_path):
    model = randomize(kt.SequenceClassifier(encoder(num_segments=1), 2))
    classifier = kt.Classifier(model, small_tokenizer("wordpiece"))
    engine = kt.load(kt.export_ctranslate2(classifier, tmp_path))
    assert_same_predictions(engine.classify(SENTENCES), classifier.classify(SENTENCES))


def test_a_setting_may_be_one_of_numpys_numbers(tmp_path):
    classifier = classifier_of()
    classifier.max_length = np.int64(16)
    assert kt.load(kt.export_ctranslate2(classifier, tmp_path, probes=())).max_length == 16
