"""A run costs no file of the user's, and no model."""

import json
import shutil

import keras
import numpy as np
import pytest
from helpers import ROOT, SMALL_RUN, assert_close, small_model

import keras_transformer as kt
from keras_transformer.tasks.translate.evaluation import Evaluation

PAIRS = ROOT / "tests/fixtures/pairs.tsv"
RUN = SMALL_RUN | {"table": PAIRS, "vocabulary_size": 320, "checkpoint_every": 2, "steps": 4}
RUN |= {"warmup_steps": 0, "learning_rate": 0.01}


def train(output, **changes):
    return kt.train(kt.TrainingConfig(output=output, **RUN | changes))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def give_scores(monkeypatch, *scores):
    remaining = iter(scores)
    monkeypatch.setattr(
        kt.Translator, "evaluate", lambda *_, **__: Evaluation(next(remaining), 0, 1, "", "")
    )


def table_at(folder, step):
    return np.load(folder / f"checkpoints/step-{step:08d}.npz")["weights/0"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its best model is that of step 2, and its last that of step 4."""
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        give_scores(patch, 30, 20, 10)
        train(folder, valid_table=PAIRS)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    "content",
    [
        '{"en": "A dog.", "de": "Ein Hund."}\n',
        '[{"en": "A dog.", "de": "Ein Hund."}]',
        '{"format_version": 1, "epochs": 3}',
        "",
    ],
)
@pytest.mark.parametrize("task", ["translate", "generate"])
def test_a_folder_is_not_ours_for_having_a_training_json(task, content, tmp_path):
    (tmp_path / "training.json").write_text(content)
    (tmp_path / "tokenizer.json").write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(kt.InputError, match="not a training folder: its training.json is no run's"):
        kt.train(kt.TrainingConfig(task=task, table=PAIRS, output=tmp_path))
    assert files_of(tmp_path) == before and len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize("name", ["tokenizer.json", "task.json", "checkpoint_config.json"])
def test_a_users_file_in_a_training_folder_is_refused(name, folder):
    (folder / name).write_text("mine")
    before = files_of(folder)
    with pytest.raises(kt.InputError, match=f"{name} would be lost"):
        train(folder, valid_table=PAIRS, steps=6)
    assert files_of(folder) == before


@pytest.mark.slow
def test_a_run_without_a_checkpoint_may_start_again_with_another_tokenizer(folder):
    shutil.rmtree(folder / "checkpoints")
    for name in ("model.keras", "translator.json"):
        (folder / name).unlink()
    assert train(folder, vocabulary_size=310, steps=1).tokenizer.vocabulary_size == 310


@pytest.mark.matrix
@pytest.mark.parametrize(("score", "best_step"), [(9, 2), (1, 4)])
def test_the_best_model_competes_on_other_validation_text_and_is_kept(
    score, best_step, finished, folder, tmp_path, monkeypatch
):
    (tmp_path / "other.tsv").write_text("A dog.\tEin Hund.\n")
    give_scores(monkeypatch, score, 5, 3)
    for _ in range(2):  # The second time, there is nothing new to judge or to keep.
        model = train(folder, valid_table=tmp_path / "other.tsv").model
        assert_close(model.weights[0], table_at(finished, best_step), 0)
    (kept,) = (folder / "earlier_models").iterdir()
    assert_close(kt.load(kept).model.weights[0], table_at(finished, 2), 0)
    scores = json.loads((folder / "training.json").read_text())["validations"]
    assert scores["the earlier best"][0] == score


@pytest.mark.slow
def test_a_model_that_was_saved_over_a_runs_outlives_resuming(folder, monkeypatch):
    mine = kt.Translator(small_model(320, hidden_dim=8), kt.load(folder).tokenizer)
    mine.save(folder, overwrite=True)
    give_scores(monkeypatch, 5, 3)
    for _ in range(2):
        assert_close(train(folder, valid_table=PAIRS).model.weights[0], table_at(folder, 4), 0)
    (kept,) = (folder / "earlier_models").iterdir()
    assert_close(kt.load(kept).model.get_weights(), mine.model.get_weights(), 0)


@pytest.mark.slow
def test_a_global_policy_does_not_round_the_model_that_a_run_begins_from(finished, tmp_path):
    options = {"init_from": finished, "table": PAIRS, "steps": 1, "learning_rate": 1e-12}
    keras.config.set_dtype_policy("bfloat16")
    try:
        kt.train(kt.TrainingConfig(output=tmp_path, tensorboard=False, warmup_steps=0, **options))
    finally:
        keras.config.set_dtype_policy("float32")
    assert_close(table_at(tmp_path, 1), table_at(finished, 2), 1e-7)
