"""The example that makes the included model's corpus."""

import runpy
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_close, needs_tensorflow

import keras_transformer as kt

pytestmark = needs_tensorflow


@pytest.fixture(scope="module")
def distill():
    return SimpleNamespace(**runpy.run_path(ROOT / "examples/distill.py"))


def test_splices_are_all_the_new_lines_that_meet_at_a_shared_word(distill):
    lines = ["A dog runs on grass", "Two cats sit on stones", "Nothing is shared here"]
    expected = ["A dog runs on stones", "Two cats sit on grass"]
    assert sorted(distill.splices(lines, seed=0)) == expected
    assert not list(distill.splices(["Short", "lines only"], seed=0))


def test_an_ensemble_gives_its_members_mean_probabilities(distill):
    shape = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8}
    members = [kt.Transformer(20, **shape) for _ in range(2)]
    source, target = np.array([[5, 6, 3, 0]]), np.array([[2, 7, 8]])
    inputs = {"encoder_token_ids": source, "decoder_token_ids": target}
    expected = np.mean([keras.ops.softmax(member(inputs)) for member in members], axis=0)
    caches = [member.init_cache(source, 3) for member in members]
    logits, _ = distill.Ensemble(members).step(target, caches, 0)
    assert_close(keras.ops.softmax(logits), expected)


@pytest.mark.slow
def test_a_teacher_beside_itself_writes_its_own_translations(
    distill, trained, translator, corpus, tmp_path, monkeypatch
):
    flags = ["--source", corpus["source"], "--lines", 21, "--batch-size", 8]
    flags += ["--num-beams", translator.num_beams, "--output", tmp_path / "new"]
    monkeypatch.setattr(sys, "argv", list(map(str, ["distill.py", trained, trained, *flags])))
    distill.main()
    pairs = kt.Corpus.from_files(tmp_path / "new.source", tmp_path / "new.target")
    sources, targets = map(list, zip(*pairs, strict=True))
    assert len(set(sources) - set(corpus["source"].read_text("utf-8").splitlines())) == 21
    assert targets == translator.translate(sources, split_sentences=False, protect=False)
