"""What a release stored opens in every later one. Never regenerate these files to pass a test."""

import shutil

import pytest
from helpers import ROOT

import keras_transformer as kt

TRAINING_FOLDER = ROOT / "tests/fixtures/training-v1"
# A rate that drops nothing still gives the checkpoints their random state.
RUN = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8, "dropout": 1e-9}
RUN |= {"vocabulary_size": 320, "batch_tokens": 100, "steps": 8, "checkpoint_every": 4}
RUN |= {"warmup_steps": 2, "learning_rate": 0.02, "cooldown": 0.0, "consistency_weight": 0.0}
RUN |= {"table": TRAINING_FOLDER.with_name("pairs.tsv"), "tensorboard": False}


def test_a_stored_training_folder_resumes_to_the_model_that_it_reached(tmp_path, capsys):
    folder = shutil.copytree(TRAINING_FOLDER, tmp_path / "run")
    (folder / "checkpoints/step-00000008.npz").unlink()
    (folder / "model.keras").unlink()
    resumed = kt.train(kt.TrainingConfig(output=folder, **RUN))
    assert "Resuming from step 4" in capsys.readouterr().out
    sides = list(zip(*kt.Corpus.from_table(RUN["table"]), strict=True))
    assert resumed.score(*sides) == pytest.approx(
        kt.Translator.load(TRAINING_FOLDER).score(*sides), abs=1e-3
    )
