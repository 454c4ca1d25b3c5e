"""`train --task classify` and `--task tag`."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from encoder_tasks import TAGS, save_bert, save_records, stories
from helpers import ROOT, assert_close, needs_tensorflow
from plans import planned, said_of_the_text

import keras_transformer as kt
from keras_transformer.optimization.schedule import LinearSchedule
from keras_transformer.training import run, strategy

TEXTS, ANIMALS, ENTITIES = zip(*stories(), strict=True)
QUICK = {"steps": 80, "learning_rate": 0.02, "checkpoint_every": 40, "tensorboard": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelling")
    save_bert(folder / "theirs", "Model")
    kt.Embedder.from_pretrained(folder / "theirs").save(folder / "encoder")
    return folder


def config_for(folder, name, labels, task="classify", **options):
    rows = zip(TEXTS, labels, strict=True)
    table = save_records(folder / f"{name}.jsonl", ("text", "label"), rows)
    files = {"output": folder / name, "init_from": folder / "encoder", "table": table}
    return kt.TrainingConfig(task=task, **files | QUICK | options)


@pytest.fixture(scope="module")
def config(folder):
    config = config_for(folder, "animals", ANIMALS, tensorboard=True)
    return dataclasses.replace(config, valid_table=config.table)


@pytest.fixture(scope="module")
def classifier(config):
    return kt.train(config)


def test_a_classifier_learns_and_is_watched(classifier, config):
    assert [each.label for each in classifier.classify(TEXTS)] == list(ANIMALS)
    scores = json.loads((config.output / "training.json").read_text())["validations"]
    assert scores["step 0"][0] < 0.8 and max(scores.values()) == [1, 1]
    runs = {each.name for each in (config.output / "logs").iterdir()}
    assert runs == {"train", "validation", "confusion"}
    assert classifier.checkpoint_config["model_type"] == "bert" and classifier.max_length == 64


@pytest.mark.slow
def test_it_resumes_exactly(classifier, config, tmp_path, capsys):
    folder, last = shutil.copytree(config.output, tmp_path / "run"), "checkpoints/step-00000080.npz"
    (folder / last).unlink()
    kt.train(dataclasses.replace(config, output=folder))
    assert "Resuming from step 40" in capsys.readouterr().out
    assert_close(dict(np.load(folder / last)), dict(np.load(config.output / last)), 1e-6)


@pytest.mark.slow
def test_a_tagger_learns_and_reads_a_long_text_whole(folder):
    tagger = kt.train(config_for(folder, "entities", ENTITIES, "tag", steps=150, dropout=0.0))
    assert sorted(tagger.labels) == sorted(TAGS) and tagger.evaluate(TEXTS, ENTITIES).f1 == 1
    text = " ".join(TEXTS)
    assert tagger.tag([text])[0][-1].end > len(text) - len(TEXTS[-1])


@pytest.fixture(scope="module")
def encoder(folder):
    return kt.load(folder / "encoder")


@pytest.fixture
def plan(encoder, tmp_path):
    """The trainer and the plan of a run."""

    def plan(labels, parent=encoder, **options):
        rows = zip(TEXTS, labels, strict=True)
        table = save_records(tmp_path / "rows.jsonl", ("text", "label"), rows)
        return planned(parent, **{"task": "classify", "table": table} | options)

    return plan


@pytest.mark.parametrize(
    ("cells", "options", "problem_type", "labels", "first_targets"),
    [
        ([10, 9.0, "9"], {}, "single_label", ["9", "10"], [1, 0, 0]),
        ([0.5, "2", -1], {}, "regression", ["score"], [[0.5], [2], [-1]]),
        ([1, 5, 3], {"problem_type": "regression"}, "regression", ["score"], [[1], [5], [3]]),
        ([["b", "a"], [], "b"], {}, "multi_label", ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
    ],
)
def test_the_kind_of_labels_is_found(cells, options, problem_type, labels, first_targets, plan):
    trainer, _ = plan(cells * 12, **options)
    assert (trainer.problem_type, trainer.labels) == (problem_type, labels)
    preprocessor = trainer.preprocessor(trainer.parent.tokenizer, 64)
    _, targets, weights = preprocessor.batch(
        preprocessor.rows([("a", each) for each in cells]), (4, 8)
    )
    assert targets[:3].tolist() == first_targets and weights.tolist() == [1, 1, 1, 0]


def test_spellings_are_merged_and_the_data_is_described(plan):
    trainer, decided = plan(["big dog", "big dog", "Big Dog", "cat", "cat ", None] * 6)
    with pytest.warns(UserWarning, match="count as one: 'Big Dog' as 'big dog', 'cat ' as 'cat'"):
        printed = said_of_the_text(trainer, decided)
    assert trainer.labels == ["big dog", "cat"] and "30 examples; skipped 6 empty" in printed
    assert "'big dog' (18 times), and the rarest 'cat' (12)" in printed and "head is new" in printed
    assert decided.recipe.warmup_steps == decided.recipe.steps // 10 > 0


def test_a_head_that_has_the_labels_is_kept(classifier, plan):
    trainer, _ = plan(ANIMALS, classifier, task=None)
    assert_close(trainer.model(None, {}).get_weights(), classifier.model.get_weights(), 0)
    other = plan(["x", "y", "z"] * 12, classifier)[0].model(None, {})
    assert other.labels == ["x", "y", "z"]
    assert_close(other.encoder.get_weights(), classifier.model.encoder.get_weights(), 0)


@pytest.mark.parametrize(
    ("theirs", "cells", "problem_type", "prompt"),
    [
        ("regression", [0, 1, 1], "multi_label", "dogs "),
        ("regression", [0.2, 1, 0], "regression", "dogs "),
        ("multi_label", [0.2, 1, 0], "multi_label", "dogs "),
        ("multi_label", [0.2, 5, 0], "regression", "dogs "),
        ("multi_label", ["x", "y", "z"], "single_label", ""),
    ],
)
def test_a_rerankers_prompt_stays_with_its_head(theirs, cells, problem_type, prompt, encoder, plan):
    model, tokenizer = (
        kt.SequenceClassifier(encoder.model.encoder, 1, problem_type=theirs),
        encoder.tokenizer,
    )
    trainer, decided = plan(cells * 12, kt.Classifier(model, tokenizer, prompt="dogs "))
    preprocessor = trainer.preprocessor(tokenizer, 64)
    ((ids, *_),) = preprocessor.rows([("ran", cells[0])])
    assert trainer.problem_type == problem_type
    assert ids == tokenizer.tokenize([f"{prompt}ran"])[0].ids
    assert trainer.task(decided, model, preprocessor).prompt == prompt


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["dog", "Dog "] * 18, {}, "only the label 'dog'.*at least two classes"),
        (TEXTS, {}, "Most texts have a label of their own"),
        (["a", "b", "a|b"] * 12, {}, r"'a\|b' may be one label or several"),
        ([[0, 1, 1], [1, 0, 0]] * 18, {}, "lists of 0 and 1"),
        (ANIMALS, {"problem_type": "regression"}, "gives a score, but a text has the label 'dogs'"),
        ([[]] * 36, {"task": "tag"}, "no entity"),
        (ANIMALS, {"parent": None}, "fine-tunes an encoder"),
        (ANIMALS, {"task": None}, "To learn labels from this embedder, pass `task=classify`"),
        (ANIMALS, {"preset": "tiny"}, "`preset` is no option of `task=classify`"),
        (ANIMALS, {"num_layers": 3}, "`num_layers` is 3, but the model of `init_from` has 1"),
    ],
)
def test_what_cannot_be_learned_is_refused(labels, options, message, plan):
    with pytest.raises(kt.InputError, match=message):
        said_of_the_text(*plan(labels, **options))


def test_a_translator_is_no_encoder_and_the_refused_run_leaves_nothing(tmp_path):
    parent = ROOT / "tests/fixtures/training-v1"
    with pytest.raises(kt.InputError, match="fine-tunes an encoder"):
        kt.train(config_for(tmp_path, "run", ANIMALS, init_from=parent))
    assert not (tmp_path / "run").exists()


def test_entities_inside_words_are_counted(plan):
    with pytest.warns(UserWarning, match="72 of the first 72 entities .* inside a word"):
        said_of_the_text(
            *plan([[(a + 1, b, c) for a, b, c in spans] for spans in ENTITIES], task="tag")
        )


def test_the_rate_rises_and_falls_in_straight_lines():
    rates = [float(LinearSchedule(8.0, 2, 6, 1.0)(step)) for step in range(7)]
    assert rates == [4, 8, 8, 6, 4, 2, 0]


@pytest.mark.slow
def test_lora_learns_several_labels_and_says_which_one_training_lacks(folder):
    labels = [["cats", "purring"] if animal == "cats" else [animal] for animal in ANIMALS]
    valid = save_records(
        folder / "valid.jsonl", ("text", "label"), [("Moo", ["cows"]), (TEXTS[0], labels[0])]
    )
    config = config_for(folder, "several", labels, lora_rank=4, valid_table=valid, steps=200)
    with pytest.warns(UserWarning, match="not trained on the labels 'cows'"):
        kt.train(dataclasses.replace(config, output=folder / "short", steps=1))
    tuned = kt.train(dataclasses.replace(config, valid_table=None))
    assert tuned.evaluate(TEXTS, labels).f1 > 0.9
    tables = [each.model.encoder.token_embedding for each in (tuned, kt.load(folder / "encoder"))]
    assert_close(tables[0].embeddings, tables[1].embeddings, 0)


@pytest.mark.slow
def test_a_reranker_keeps_its_head_and_learns_from_pairs(folder):
    save_bert(folder / "their reranker", "ForSequenceClassification", ["LABEL_0"])
    kt.Classifier.from_pretrained(folder / "their reranker").save(folder / "reranker")
    rows = [
        ("dogs", text, int(animal == "dogs")) for text, animal in zip(TEXTS, ANIMALS, strict=True)
    ]
    table = save_records(folder / "pairs.jsonl", ("query", "passage", "relevant"), rows)
    options = {"table": table, "valid_table": table, "columns": ("query", "passage", "relevant")}
    # Each process has other token ids, and from some starts the loss stays flat for 80 steps.
    options |= QUICK | {"steps": 400, "learning_rate": 0.01, "checkpoint_every": 200}
    options |= {"dropout": 0.0, "attention_dropout": 0.0}
    tuned = kt.train(
        kt.TrainingConfig(output=folder / "tuned", init_from=folder / "reranker", **options)
    )
    queries, passages, relevant = zip(*rows, strict=True)
    assert tuned.labels == ["LABEL_0"]
    assert [round(each.score) for each in tuned.classify(queries, passages)] == list(relevant)


@pytest.mark.slow
@needs_tensorflow
def test_two_devices_with_micro_batches_make_the_updates_of_one(folder, monkeypatch):
    save_bert(folder / "still", "ForTokenClassification", TAGS, classifier_dropout=0.0)
    kt.Tagger.from_pretrained(folder / "still").save(folder / "tagger")
    options = {"init_from": folder / "tagger", "dropout": 0.0, "attention_dropout": 0.0, "steps": 4}
    alone = kt.train(config_for(folder, "alone", ENTITIES, "tag", **options))
    monkeypatch.setattr(run, "choose_devices", strategy.choose_devices)
    shared = kt.train(
        config_for(folder, "shared", ENTITIES, "tag", accumulation_steps=2, **options)
    )
    ids = np.array([alone.tokenizer.tokenize(TEXTS[:1])[0].ids])
    assert_close(shared.model(ids), alone.model(ids), 1e-3)
