"""No way of stopping a run loses work or changes its result."""

import dataclasses
import errno
import gc
import json
import os
import re
import shutil
import signal
import sys
import time

import keras
import numpy as np
import pytest
from helpers import ROOT, SMALL_RUN, assert_close, needs_tensorflow, run, small_model, token_batch
from stored_models import READ_BY_POSITION_RUN, UNFINISHED_RUNS

import keras_transformer as kt
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.optimization import token_objective
from keras_transformer.training import run as training_run
from keras_transformer.training.callbacks import Progress
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.selection import ModelSelection


@pytest.fixture(scope="module")
def train(corpus):
    def train(output, **changes):
        options = {"source": corpus["source"], "target": corpus["target"], "checkpoint_every": 4}
        return kt.train(
            kt.TrainingConfig(output=output, **SMALL_RUN | options | {"steps": 10} | changes)
        )

    return train


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def last_checkpoint(folder):
    return dict(np.load(folder / "checkpoints/step-00000010.npz"))


def stored_steps(folder):
    return sorted(file.name for file in (folder / "checkpoints").iterdir())


def at_step(monkeypatch, step, action):
    monkeypatch.setattr(
        Progress, "_after_step", lambda self, now, logs: now == step and action(self)
    )


@pytest.mark.slow
def test_signals_save_and_the_same_call_resumes_exactly(
    train, unbroken, tmp_path, monkeypatch, capsys
):
    handler = signal.getsignal(signal.SIGTERM)
    for step, number in ((3, signal.SIGINT), (6, signal.SIGTERM)):
        at_step(monkeypatch, step, lambda _, number=number: os.kill(os.getpid(), number))
        with pytest.raises(KeyboardInterrupt, match=f"Step {step} is saved"):
            train(tmp_path)
    train(tmp_path)
    assert "Resuming from step 6" in capsys.readouterr().out
    assert_close(last_checkpoint(tmp_path), last_checkpoint(unbroken), 0)
    assert stored_steps(tmp_path) == stored_steps(unbroken)
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.slow
def test_the_consistency_loss_begins_at_its_step(train, unbroken, tmp_path):
    train(tmp_path, consistency_weight=5.0, consistency_start=4)
    tables = {
        step: [
            np.load(folder / f"checkpoints/step-{step:08d}.npz")["weights/0"]
            for folder in (tmp_path, unbroken)
        ]
        for step in (4, 8)
    }
    assert np.array_equal(*tables[4]) and not np.array_equal(*tables[8])


@pytest.mark.slow
@pytest.mark.parametrize(("dropout", "passes"), [(0.0, {False}), (0.1, {True})])
def test_only_a_model_with_dropout_takes_a_second_pass(
    dropout, passes, train, tmp_path, monkeypatch
):
    paired, losses = set(), token_objective.fused_token_losses

    def recorded(*given):
        paired.add(given[-1])
        return losses(*given)

    monkeypatch.setattr(token_objective, "fused_token_losses", recorded)
    train(tmp_path, dropout=dropout, consistency_weight=1.0, steps=1)
    assert paired == passes


@pytest.mark.slow
def test_a_signal_just_before_the_consistency_loss_begins_is_not_lost(train, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSelection, "_act", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="Step 4 is saved"):
        train(tmp_path, consistency_weight=1.0, consistency_start=4)


def test_running_out_of_memory_names_the_remedy(train, copy, monkeypatch):
    monkeypatch.setattr(kt.Transformer, "fit", lambda *_, **__: np.empty(2**55))
    with pytest.raises(kt.TrainingError, match="`accumulation_steps`.*step 10 is kept"):
        train(copy, steps=12)


@pytest.mark.slow
def test_a_run_keeps_its_batches_when_xla_comes_or_goes(train, unbroken, copy, capsys):
    sizes = []
    for use_xla in (False, True):
        train(copy, use_xla=use_xla)
        sizes += re.findall(r"(\d+) an epoch", capsys.readouterr().out)[-1:]
    assert sizes[0] == sizes[1]


@pytest.mark.slow
def test_a_damaged_newest_checkpoint_falls_back(train, unbroken, copy, caplog):
    newest = copy / "checkpoints/step-00000010.npz"
    content = bytearray(newest.read_bytes())
    content[5000] ^= 1
    newest.write_bytes(content)
    train(copy)
    assert "is damaged; going back to step 8" in caplog.text
    assert_close(last_checkpoint(copy), last_checkpoint(unbroken), 0)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(train, unbroken, copy, monkeypatch):
    def fill_up(stream, **arrays):
        stream.write(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(kt.TrainingError, match="No space left.*step 10 is kept"):
        train(copy, steps=12)
    assert stored_steps(copy) == stored_steps(unbroken)


@pytest.mark.slow
def test_a_nan_loss_keeps_the_last_checkpoint_and_model(train, unbroken, copy):
    with pytest.raises(kt.TrainingError, match="NaN.*step 10 is kept.*rate.*vocabulary"):
        train(copy, steps=20, learning_rate=1e30)
    assert stored_steps(copy) == stored_steps(unbroken)
    assert (copy / "model.keras").read_bytes() == (unbroken / "model.keras").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_dim": 32}, "`hidden_dim` was 16 and is now 32"),
        ({"num_heads": 4}, "`num_heads` was 2 and is now 4"),
        ({"rotary_base": 50}, "`rotary_base` was 10000 and is now 50"),
        ({"seed": 1}, "`seed` was 0 and is now 1"),
        ({"vocabulary_size": 390}, "vocabulary size was 400 and is now 390"),
    ],
)
def test_another_model_is_refused_by_name(train, copy, changes, message):
    with pytest.raises(kt.InputError, match=message):
        train(copy, **changes)


def test_other_text_is_refused_but_the_same_text_saved_differently_is_not(
    train, corpus, copy, tmp_path, capsys
):
    with pytest.raises(kt.InputError, match="the training data was"):
        train(copy, source=corpus["target"], target=corpus["source"])
    resaved = tmp_path / "resaved"
    resaved.write_bytes(b"\xef\xbb\xbf" + corpus["source"].read_bytes().replace(b"\n", b"\r\n"))
    train(copy, source=resaved)
    assert "Resuming from step 10" in capsys.readouterr().out


def test_a_second_run_in_the_folder_is_refused(train, copy):
    with TrainingFolder(copy).claimed(), pytest.raises(kt.InputError, match="Another run"):
        train(copy)


def test_a_model_without_checkpoints_is_not_overwritten(train, copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(kt.InputError, match="holds a model but no checkpoint"):
        train(copy)


@needs_tensorflow
@pytest.mark.slow
def test_a_users_own_fit_resumes_exactly(pairs, tokenizer, tmp_path):
    def fit(folder, steps, seed):
        keras.utils.set_random_seed(seed)
        model = small_model(400, dropout=0.2)
        model.compile(keras.optimizers.Adam(0.01))
        checkpoints = kt.callbacks.Checkpoints(tmp_path / folder, every=3, keep=2)
        start = checkpoints.restore(model)
        data = kt.translation_dataset(
            pairs[:40], tokenizer, batch_tokens=100, start_step=start, steps=steps
        )
        model.fit(data, callbacks=[checkpoints], shuffle=False, verbose=0)
        return model, checkpoints

    fit("broken", 4, seed=0)
    (resumed, checkpoints), (whole, _) = fit("broken", 12, seed=1), fit("whole", 12, seed=0)
    assert_close(resumed.get_weights(), whole.get_weights(), 0)

    assert checkpoints.average(resumed) == [9, 12]
    tables = [np.load(file)["weights/0"] for file in (tmp_path / "broken").iterdir()]
    assert_close(resumed.weights[0], np.mean(tables, axis=0))


@needs_tensorflow
@pytest.mark.slow
def test_sigkill_at_random_moments_changes_nothing(tmp_path):
    """The first kill comes while the run starts. Each costs a process, so the script has more."""
    script = ROOT / "benchmarks/kill_and_resume.py"
    result = run([sys.executable, script, "--kills", 3, "--folder", tmp_path])
    assert "Identical after 3 kills" in result.stdout


def regression():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=4)
    return model, np.ones((7, 1))


def test_a_short_last_execution_counts_its_own_steps(tmp_path):
    model, data = regression()
    callbacks = [kt.callbacks.Checkpoints(tmp_path, every=100)]
    model.fit(data, data, batch_size=1, epochs=2, callbacks=callbacks, verbose=0)
    assert kt.callbacks.Checkpoints(tmp_path).restore(regression()[0]) == 14


@pytest.mark.parametrize("is_ours", [True, False])
def test_ctrl_c_works_after_fit_has_failed(is_ours, tmp_path):
    model, data = regression()
    x = y = data
    if is_ours:
        model, (x, y) = small_model(), token_batch()
        model.compile()
    handler = signal.default_int_handler
    signal.signal(signal.SIGINT, handler)  # A background job starts with it ignored.
    failure = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(x, y, callbacks=[kt.callbacks.Checkpoints(tmp_path), failure], verbose=0)
    assert (signal.getsignal(signal.SIGINT) == handler) == is_ours
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) == handler


def test_a_zeroed_token_cache_is_rebuilt(train, unbroken, copy):
    (ids,) = copy.glob("cache/*/token_ids.bin")
    ids.write_bytes(bytes(ids.stat().st_size))
    train(copy)
    assert ids.read_bytes() == (unbroken / ids.relative_to(copy)).read_bytes()


@pytest.mark.slow
def test_a_checkpoint_under_another_steps_name_is_noticed(train, unbroken, copy, caplog):
    shutil.copy(copy / "checkpoints/step-00000004.npz", copy / "checkpoints/step-00000010.npz")
    train(copy)
    assert "is damaged; going back to step 8" in caplog.text
    assert_close(last_checkpoint(copy), last_checkpoint(unbroken), 0)


def test_ctrl_c_in_a_collector_hook_is_not_lost(train, tmp_path, monkeypatch):
    def interrupted_hook(*_):
        gc.callbacks.remove(interrupted_hook)
        raise KeyboardInterrupt

    def tokenise(*_, **__):
        gc.callbacks.append(interrupted_hook)
        gc.collect()
        for _ in range(500):
            time.sleep(0.01)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(EncodedCorpus, "cached", tokenise)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)


def test_a_run_begun_with_another_reader_keeps_its_rows_or_says_why_not(tmp_path, monkeypatch):
    """Its release took a record's first key for the source, and so read these pairs backwards."""
    stored = shutil.copytree(ROOT / "tests/fixtures/read-by-position-v2", tmp_path / "copy")
    folder, trained_on = stored / "run", []
    monkeypatch.setattr(training_run, "_run_steps", lambda *given: trained_on.append(given[5]))
    config = kt.TrainingConfig(output=folder, table=stored / "pairs.jsonl", **READ_BY_POSITION_RUN)
    sources, targets = zip(*kt.Corpus.from_table(config.table), strict=True)
    assert sources[0] == json.loads(config.table.read_text().partition("\n")[0])["source"]
    tokenizer = kt.Tokenizer(folder / "tokenizer.model")

    def learned_targets(**changes):
        kt.train(dataclasses.replace(config, **changes))
        batches = trained_on[-1].between(0, trained_on[-1].steps_per_epoch)
        return {text for _, ids in batches for text in tokenizer.decode(ids)} - {""}

    (entry,) = folder.glob("cache/tokens-*")
    with pytest.raises(kt.InputError, match="Cannot resume"):
        learned_targets(columns=("source", "target"))
    assert learned_targets() == set(sources)  # That refusal has not cost it its rows.
    entry.rename(tmp_path / "aside")
    with pytest.raises(kt.InputError, match="training data was 12 pairs.*read other examples"):
        learned_targets()
    assert learned_targets(columns=("target", "source")) == set(sources)

    (tmp_path / "aside").rename(entry)
    shutil.rmtree(folder / "checkpoints")  # As after a kill before the first checkpoint
    (folder / "translator.json").unlink()
    monkeypatch.setattr(training_run, "load", lambda _: None)
    assert learned_targets(tokenizer=folder / "tokenizer.model") == set(targets)


def test_labels_that_are_now_read_differently_end_an_older_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures")
    folder = shutil.copytree("unfinished-v2/classify-lora", tmp_path / "run")
    read = kt.Corpus.__iter__
    monkeypatch.setattr(kt.Corpus, "__iter__", lambda self: iter([*read(self), ("Moo", "cows")]))
    with pytest.raises(kt.InputError, match="set of labels was 2.*an earlier release began"):
        kt.train(kt.TrainingConfig(output=folder, **UNFINISHED_RUNS["classify-lora"]))
