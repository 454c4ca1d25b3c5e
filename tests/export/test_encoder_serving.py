"""The SavedModels of classifiers, taggers and embedders, in the loader that TF Serving uses."""

import json

import numpy as np
import pytest
from helpers import ROOT, SMALL_MODEL, assert_close, needs_tensorflow, randomize
from serving import assert_stock_ops_and_warm_up, hexed, served
from small_tokenizers import (
    KINDS,
    SENTENCES,
    random_texts,
    real_texts,
    small_tokenizer,
    without_controls,
)

import keras_transformer as kt
from keras_transformer.errors import TruncationWarning
from keras_transformer.models.classifiers import SequenceClassifier, TokenClassifier
from keras_transformer.models.embedding_model import EmbeddingModel
from keras_transformer.tasks.classify import serving
from keras_transformer.tasks.session import Session
from keras_transformer.tasks.tag.tagger import Entity

pytestmark = [needs_tensorflow, pytest.mark.filterwarnings("ignore:Texts of more than")]
FIXTURES = ROOT / "tests/fixtures"
TAGS = ["O", "B-PER", "I-PER", 'I-"x"', "E-PER", "S-Ort"]
TEXTS = [*SENTENCES, "", " ", 'a "b" \\ [SEP] </s>\n\uffff', "dogs " * 70]
TEXTS += without_controls(random_texts(60))
BAD = [b"\xff dogs", b"a\xed\xa0\x80"]


def request(folder, *sides):
    inputs = dict(zip(("text", "text_pair"), map(hexed, sides), strict=False))
    return str(folder), "pairs" if sides[1:] else "serving_default", inputs


def encoder():
    return kt.EncoderModel(400, **SMALL_MODEL, positions="learned", max_length=24)


def tagger_of(kind):
    model = randomize(TokenClassifier(encoder(), TAGS), 0.7)
    return kt.Tagger(model, small_tokenizer(kind))


def assert_same_predictions(answer, predictions, tolerance=1e-4):
    assert answer["label"][: len(predictions)] == [each.label for each in predictions]
    for name in ("score", "scores", "logits"):
        values = [getattr(each, name) for each in predictions]
        values = [list(each.values()) for each in values] if name == "scores" else values
        assert_close(np.array(answer[name][: len(values)]), np.array(values), tolerance)


def assert_same_entities(rows, entities, tolerance=1e-4):
    assert sum(map(len, entities)) > len(entities) / 4
    for row, expected in zip(rows, entities, strict=True):
        assert json.loads(row) == [
            each._asdict() | {"score": pytest.approx(each.score, abs=tolerance)}
            for each in expected
        ]


@pytest.fixture(scope="module")
def tasks():
    """Each with another kind of tokenizer."""
    classifier = randomize(SequenceClassifier(encoder(), ["bad", "gut", "très bon"]))
    embedder = randomize(EmbeddingModel(encoder(), truncate_dim=5))
    prompts = {"prompts": {"long": "two dogs ran: ", "none": ""}, "include_prompt": False}
    return (
        kt.Classifier(classifier, small_tokenizer("wordpiece")),
        tagger_of("unigram"),
        kt.Embedder(embedder, small_tokenizer("bpe"), prompt="query: ", **prompts),
    )


@pytest.fixture(scope="module")
def folders(tasks, tmp_path_factory):
    """Without probes, since the tests compare far more. The published models have them."""
    new_folder = tmp_path_factory.mktemp
    return [kt.export_saved_model(task, new_folder("served"), probes=()) for task in tasks]


@pytest.fixture(scope="module")
def answers(folders):
    rows = {"mixed": [*TEXTS, *BAD, "x " * 10**6], "bad": BAD, "none": [], "one": TEXTS[:1]}
    requests = {
        (task, name): request(folder, rows[name])
        for task, folder in zip(("classify", "tag", "embed"), folders, strict=True)
        for name in rows
    }
    requests["pairs"] = request(folders[0], [*TEXTS, "a"], [*TEXTS[::-1], BAD[0]])
    return dict(zip(requests, served(*requests.values()), strict=True))


def test_the_classifier_answers_as_in_python(tasks, folders, answers):
    for answer, sides in (
        (answers["classify", "mixed"], [TEXTS]),
        (answers["pairs"], [TEXTS, TEXTS[::-1]]),
    ):
        assert_same_predictions(answer, tasks[0].classify(*sides))
        cut = [each.truncated for each in tasks[0].tokenizer.tokenize(*sides, max_length=24)]
        assert answer["truncated"][: len(cut)] == cut and set(cut) == {False, True}
    assert "UTF-8" in answers["pairs"]["error"][-1]
    assert json.loads((folders[0] / "assets.extra/labels.json").read_text()) == tasks[0].labels


def test_the_tagger_answers_as_in_python(tasks, answers):
    assert_same_entities(answers["tag", "mixed"]["entities"][: len(TEXTS)], tasks[1].tag(TEXTS))
    assert "100000 characters" in answers["tag", "mixed"]["error"][-1]


def test_the_embedder_answers_as_in_python(tasks, answers):
    answer = answers["embed", "mixed"]
    assert_close(np.array(answer["embedding"][: len(TEXTS)]), tasks[2].embed(TEXTS), 1e-4)
    assert_close(np.array(answers["embed", "one"]["embedding"]), tasks[2].embed(TEXTS[:1]), 1e-4)
    assert answer["truncated"][-1] and not answer["error"][-1]


@pytest.mark.parametrize(
    ("task", "outputs"),
    [
        ("classify", ["label", "score", "scores", "logits", "truncated"]),
        ("tag", ["entities"]),
        ("embed", ["embedding", "truncated"]),
    ],
)
def test_bad_rows_and_empty_requests_fail_nothing(task, outputs, answers):
    errors = ["The text is not valid UTF-8."] * len(BAD)
    assert answers[task, "mixed"]["error"][:-1] == [""] * len(TEXTS) + errors
    assert answers[task, "bad"]["error"] == errors
    assert answers[task, "none"] == {name: [] for name in [*outputs, "error"]}


@pytest.mark.slow
def test_a_saved_model_opens_as_its_task(tasks, folders, tmp_path):
    classifier, tagger, embedder = opened = [kt.load(folder.parent) for folder in folders]
    assert list(map(type, opened)) == list(map(type, tasks))
    for sides in ([TEXTS], [TEXTS, TEXTS[::-1]], [[]]):
        for ours, theirs in zip(
            classifier.classify(*sides), tasks[0].classify(*sides), strict=True
        ):
            assert (ours.label, ours.scores) == (
                theirs.label,
                pytest.approx(theirs.scores, abs=1e-4),
            )
    right = (tasks[0].labels * len(TEXTS))[: len(TEXTS)]
    assert classifier.evaluate(TEXTS, right) == tasks[0].evaluate(TEXTS, right)
    for ours, theirs in zip(tagger.tag(TEXTS), tasks[1].tag(TEXTS), strict=True):
        assert [each[:4] for each in ours] == [each[:4] for each in theirs]
    for name in (None, "long", "none"):
        assert_close(embedder.embed(TEXTS, name), tasks[2].embed(TEXTS, name), 1e-4)
    assert embedder.embed([]).shape == (0, 5)
    with pytest.warns(TruncationWarning, match="more than 24 tokens"):
        classifier.classify(["dogs " * 70])
    with pytest.raises(kt.InputError, match="Text 2: .*100000 characters"):
        tagger.tag(["a", "x " * 10**5])

    embedder.prompt = "other: "
    for refused, message in [
        (lambda: embedder.embed(["a"]), "take another `prompt`"),
        (lambda: classifier.model, "give its Keras `model`"),
        (lambda: classifier.dataset([("a", "bad")]), "give its `tokenizer`"),
        (lambda: tagger.save(tmp_path), "be saved"),
        (lambda: kt.export_ctranslate2(tagger, tmp_path), "be exported again"),
    ]:
        with pytest.raises(kt.InputError, match=f"is a SavedModel, which cannot {message}"):
            refused()


def test_each_served_row_chooses_its_prompt(tasks, folders):
    session, names = Session(folders[2]), ["long", "", "none", "other"]
    answer = session.run("prompts", {"text": SENTENCES[:1] * 4, "prompt_name": names})
    expected = [tasks[2].embed(SENTENCES[:1], name or None)[0] for name in names[:3]]
    assert_close(answer["embedding"][:3], np.array(expected), 1e-4)
    assert list(map(bool, answer["error"])) == [False, False, False, True]


@pytest.mark.parametrize(
    ("stored", "task"), [("saved-model-v2", "classify"), ("saved-model-with-settings-v2", "embed")]
)
def test_a_stored_saved_model_opens_as_its_task(stored, task):
    ours, theirs = kt.load(FIXTURES / stored), kt.load(FIXTURES / "tasks-v2" / task)
    if task == "embed":
        texts = [ours.prompts["query"] + text for text in SENTENCES]
        theirs.prompt = ""
        assert_close(ours.embed(SENTENCES, "query"), theirs.embed(texts), 1e-4)
        return
    for found, expected in zip(ours.classify(SENTENCES), theirs.classify(SENTENCES), strict=True):
        assert found.scores == pytest.approx(expected.scores, abs=1e-4)


def test_a_graph_that_does_more_than_compute_is_not_run(tmp_path):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def serve(text):
        tf.io.write_file(str(tmp_path / "written"), "a")
        return {"embedding": tf.ones((tf.size(text), 2)), "error": tf.zeros_like(text)}

    tf.saved_model.save(tf.Module(), str(tmp_path / "1"), {"serving_default": serve})
    with pytest.raises(kt.InputError, match="uses the op WriteFile"):
        kt.load(tmp_path).embed(["a"])
    assert not (tmp_path / "written").exists()


@pytest.mark.slow
def test_an_export_that_answers_otherwise_is_not_kept(tasks, tmp_path, monkeypatch):
    right = serving.outputs_of
    monkeypatch.setattr(serving, "outputs_of", lambda *arguments: 1.1 * right(*arguments))
    with pytest.raises(kt.InputError, match="not kept. Its logits for 'My own text' differ"):
        kt.export_saved_model(tasks[0], tmp_path, probes=["My own text"])
    assert not list(tmp_path.iterdir())


def test_the_ops_are_those_of_a_stock_server_and_each_signature_warms_up(folders):
    for folder in folders:
        assert_stock_ops_and_warm_up(folder)


def test_a_request_runs_in_batches_of_like_length():
    import tensorflow as tf

    from keras_transformer.tasks.encoder.serving import outputs_of

    class Widths:
        weights = []

        def __call__(self, inputs, training):
            totals = tf.reduce_sum(
                inputs["token_ids"] * tf.cast(inputs["padding_mask"], tf.int32), 1
            )
            width = tf.zeros_like(totals) + tf.shape(inputs["token_ids"])[1]
            return tf.cast(tf.stack([totals, width], 1), tf.float32)

    lengths = np.random.default_rng(0).integers(0, 60, 200)
    ids = tf.RaggedTensor.from_row_lengths(tf.ones(lengths.sum(), tf.int32), lengths)
    totals, widths = outputs_of(Widths(), ids, ids, 2).numpy().T
    assert totals.tolist() == lengths.tolist() and widths.sum() < 1.1 * lengths.sum()


@pytest.mark.slow
def test_every_kind_of_tokenizer_and_of_scores(tokenizer, tmp_path):
    taggers = list(map(tagger_of, KINDS))
    heads = [(["a", "b"], "multi_label"), (["score"], "regression")]
    models = [randomize(SequenceClassifier(encoder(), a, problem_type=b)) for a, b in heads]
    classifiers = [
        kt.Classifier(models[0], tokenizer),
        kt.Classifier(models[1], small_tokenizer("bpe")),
    ]
    broken = kt.Embedder(randomize(EmbeddingModel(encoder()), np.nan), small_tokenizer("bpe"))
    texts = [*TEXTS, *without_controls(random_texts(1000, seed=2))]
    tasks = [*taggers, *classifiers, broken]
    answers = served(
        *(request(kt.export_saved_model(task, tmp_path, probes=()), texts) for task in tasks)
    )
    for tagger in taggers:
        assert_same_entities(answers.pop(0)["entities"], tagger.tag(texts))
    for classifier in classifiers:
        assert_same_predictions(answers.pop(0), classifier.classify(texts))
    assert all("not a number" in error for error in answers[0]["error"])


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "task_type"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "Classifier"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "Classifier"),
        ("dslim/bert-base-NER", "Tagger"),
        ("sentence-transformers/all-MiniLM-L6-v2", "Embedder"),
        ("sentence-transformers/all-mpnet-base-v2", "Embedder"),
        ("FacebookAI/roberta-base", "Embedder"),
        ("FacebookAI/xlm-roberta-base", "Embedder"),
        ("answerdotai/ModernBERT-base", "Embedder"),
    ],
)
def test_published_models_answer_as_python_and_transformers_do(name, task_type, tmp_path):
    import torch
    import transformers

    task = getattr(kt, task_type).from_pretrained(name)
    task.max_length = min(task.max_length, 512)
    texts = [*SENTENCES, "", *real_texts()[::250], *random_texts(3), SENTENCES[1] * 40]
    sides = [texts, texts[::-1]] if "cross-encoder" in name else [texts]
    # The export's own probes load it once more, so only the smallest embedder has them.
    probes = () if task_type == "Embedder" and "MiniLM" not in name else None
    (answer,) = served(request(kt.export_saved_model(task, tmp_path, probes=probes), *sides))
    assert not any(answer["error"])

    head = {"Classifier": "ForSequenceClassification", "Tagger": "ForTokenClassification"}
    theirs = getattr(transformers, f"AutoModel{head.get(task_type, '')}").from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if task_type == "Tagger":
        assert_same_entities(answer["entities"], task.tag(texts), 1e-3)
        pipeline = transformers.pipeline(
            "ner", theirs, tokenizer=tokenizer, aggregation_strategy="first"
        )
        expected = [
            [
                Entity(
                    e["entity_group"], e["start"], e["end"], text[e["start"] : e["end"]], e["score"]
                )
                for e in pipeline(text)
            ]
            for text in SENTENCES[:3]
        ]
        assert_same_entities(answer["entities"][:3], expected, 1e-3)
        return
    cutting = {"truncation": True, "max_length": task.max_length, "return_tensors": "pt"}
    with torch.no_grad():
        rows = [[[text] for text in row] for row in zip(*sides, strict=True)]
        outputs = [theirs(**tokenizer(*row, **cutting))[0][0].numpy() for row in rows]
    assert answer["truncated"][-1]
    if task_type == "Classifier":
        assert_same_predictions(answer, task.classify(*sides), 1e-3)
        assert_close(np.array(answer["logits"]), np.array(outputs), 1e-3)
    else:
        means = np.array([states.mean(0) for states in outputs])
        norms = np.linalg.norm(means, axis=1, keepdims=True) if name.startswith("sentence") else 1
        assert_close(np.array(answer["embedding"]), task.embed(texts), 1e-3)
        assert_close(np.array(answer["embedding"]), means / norms, 1e-3)
