"""A task that is one file and one line gets the run, the folder and the export."""

import dataclasses
import json
import shutil

import keras
import numpy as np
import pytest
import toy_classifier
from helpers import ROOT, SMALL_MODEL, assert_close, needs_tensorflow, numpy, run_program

import keras_transformer as kt
from keras_transformer.tasks.task import TASKS

TEXTS = ["I have seen two dogs.", "Can you paint six hundred and ten books?", "cats " * 30]


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, "label", "toy_classifier:Classifier")
        yield


@pytest.fixture(scope="module")
def examples(pairs):
    """Whether a sentence is about animals."""
    return [(a, "animal" if "dogs" in a or "cats" in a else "thing") for a, _ in pairs[:440]]


@pytest.fixture(scope="module")
def config(examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    tables = {"table": folder / "train.tsv", "valid_table": folder / "valid.tsv"}
    for path, rows in zip(tables.values(), (examples[40:], examples[:40]), strict=True):
        path.write_text("".join(f"{text}\t{label}\n" for text, label in rows))
    options = {"vocabulary_size": 400, "batch_tokens": 300, "steps": 60, "checkpoint_every": 30}
    options |= {"warmup_steps": 5, "learning_rate": 0.02, "dropout": 0.1, **SMALL_MODEL}
    return kt.TrainingConfig(output=folder / "run", task="label", **tables, **options)


@pytest.fixture(scope="module")
def classifier(config, registered):
    return kt.train(config)


def test_it_learns_and_is_ranked_by_its_own_score(classifier, config, examples):
    scores = json.loads((config.output / "training.json").read_text())["validations"]
    assert list(scores) == ["step 30", "step 60", "the average of steps 30, 60"]
    accuracy = classifier.evaluate(*zip(*examples[:40], strict=True)).accuracy
    assert [accuracy] == max(scores.values()) and accuracy > 0.9
    assert {run.name for run in (config.output / "logs").iterdir()} == {"train", "validation"}


@pytest.mark.slow
def test_it_resumes_exactly(classifier, config, tmp_path, capsys):
    folder, last = shutil.copytree(config.output, tmp_path / "run"), "checkpoints/step-00000060.npz"
    (folder / last).unlink()
    kt.train(dataclasses.replace(config, output=folder))
    assert "Resuming from step 30" in capsys.readouterr().out
    assert_close(dict(np.load(folder / last)), dict(np.load(config.output / last)), 0)


def test_its_folder_opens_as_that_task_and_as_no_other(classifier, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/training-v1", tmp_path / "model")
    assert type(kt.load(folder)) is kt.Translator
    classifier.save(folder, overwrite=True)
    loaded = kt.load(folder)
    assert (type(loaded), loaded.labels) == (toy_classifier.Classifier, ["animal", "thing"])
    alone = [np.array([row.ids]) for row in loaded.tokenizer.tokenize(TEXTS[:2])]
    assert_close(
        loaded.logits(TEXTS[:2]), np.concatenate(numpy(list(map(classifier.model, alone))))
    )
    with pytest.raises(kt.InputError, match="cannot translate. Use keras-transformer label"):
        kt.Translator.load(folder)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(kt.InputError, match="Upgrade"):
        patch.delitem(TASKS, "label")
        kt.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_beams": 2}, "`num_beams` is no option of `task=label`"),
        ({"num_decoder_layers": 2}, "`num_decoder_layers` is no option of `task=label`"),
        ({"task": "translate"}, "`task` was label and is now translate"),
        ({"task": "sing"}, "`task` must be one of"),
        ({"init_from": ROOT / "tests/fixtures/training-v1"}, "is translate, not label"),
    ],
)
def test_what_is_another_tasks_is_refused(changes, message, classifier, config):
    with pytest.raises(kt.InputError, match=message):
        kt.train(dataclasses.replace(config, **changes))


@pytest.mark.slow
def test_it_is_fine_tuned_with_lora(classifier, config, tmp_path):
    options = {"table": config.table, "steps": 2, "warmup_steps": 0, "lora_rank": 2}
    tuned = kt.train(kt.TrainingConfig(output=tmp_path, init_from=config.output, **options))
    assert_close(
        tuned.model.token_embedding.embeddings, classifier.model.token_embedding.embeddings
    )
    assert 0 < np.abs(tuned.logits(TEXTS) - classifier.logits(TEXTS)).max() < 1


@pytest.mark.slow
@needs_tensorflow
def test_its_dataset_serves_a_fit_of_ones_own(classifier, examples):
    model = toy_classifier.Labeller.from_config(classifier.model.get_config())
    task = toy_classifier.Classifier(model, classifier.tokenizer, labels=classifier.labels)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(task.dataset(examples[:9], batch_tokens=1000), shuffle=False, verbose=0)
    texts, labels = zip(*examples[:9], strict=True)
    logits, right = task.logits(texts), [task.labels.index(label) for label in labels]
    expected = np.mean(np.logaddexp(*logits.T) - logits[np.arange(9), right])
    assert model.evaluate(task.dataset(examples[:9]), verbose=0) == pytest.approx(expected, 1e-4)


@pytest.mark.slow
@needs_tensorflow
def test_it_is_served_with_versions_and_error_rows(classifier, tmp_path):
    import tensorflow as tf

    (tmp_path / "4").mkdir()
    version = kt.export_saved_model(classifier, tmp_path)
    request = json.dumps([[*(text.encode().hex() for text in TEXTS), "ff"]])
    (answer,) = json.loads(run_program("session_client.py", version, input=request).stdout)
    assert version.name == "5" and answer["truncated"] == [False, False, True, False]
    assert answer["error"] == ["", "", "", "The text is not valid UTF-8."]
    assert_close(np.array(answer["logits"]), np.vstack([classifier.logits(TEXTS), [0, 0]]), 1e-4)
    pairs = tf.saved_model.load(version).signatures["pairs"]
    errors = pairs(text=tf.constant(TEXTS[:2]), text_pair=tf.constant([b"\xff", b"ok"]))["error"]
    assert [bool(error) for error in errors.numpy()] == [True, False]
