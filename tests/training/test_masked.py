"""`train --task masked`."""

import dataclasses
import json
import shutil
import signal
import sys

import keras
import numpy as np
import pytest
import torch
import transformers
from checkpoints import assert_same_logits
from encoder_tasks import save_bert, save_records, stories
from helpers import ROOT, assert_close, needs_tensorflow, numpy, run
from plans import planned, said_of_the_text
from small_tokenizers import KINDS, random_texts, small_tokenizer

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.tasks.masked.data import MaskedPreprocessor
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer

TEXTS, ANIMALS, ENTITIES = zip(*stories(), strict=True)
QUICK = {"task": "masked", "steps": 30, "checkpoint_every": 10, "learning_rate": 0.02}
QUICK |= {"batch_tokens": 256, "max_length": 32, "tensorboard": False}
# The run that made `fixtures/masked-v2/run`, with paths from `fixtures`
STORED_RUN = QUICK | {"init_from": "tasks-v2/tag", "text": "masked-v2/text.txt", "steps": 4}
STORED_RUN |= {"checkpoint_every": 2, "validation_split": 0.25, "average_last": 2}
KILLED_RUN = """
import json, os, sys
import keras_transformer as kt
from keras_transformer.training.callbacks import Progress

Progress.on_train_batch_begin = lambda _, n, logs=None: n == 14 and os.kill(os.getpid(), 9)
kt.train(kt.TrainingConfig(**json.loads(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    save_bert(folder / "theirs", "ForMaskedLM")
    (folder / "text.txt").write_text("\n".join(TEXTS * 4), "utf-8")
    return folder


@pytest.fixture(scope="module")
def start(folder):
    return kt.MaskedEncoder.from_pretrained(folder / "theirs")


@pytest.fixture(scope="module")
def config(folder):
    files = {"output": folder / "run", "init_from": folder / "theirs", "text": folder / "text.txt"}
    return kt.TrainingConfig(**files, **QUICK, validation_split=0.2)


@pytest.fixture(scope="module")
def adapted(config):
    return kt.train(config)


def last_checkpoint(folder):
    return dict(np.load(max((folder / "checkpoints").iterdir())))


@pytest.mark.parametrize("kind", KINDS)
def test_windows_hold_all_the_text_and_typed_control_tokens_stay_text(kind):
    tokenizer = small_tokenizer(kind)
    preprocessor = MaskedPreprocessor(tokenizer, 20)
    texts = ["a [MASK] <mask> [SEP] </s> dog", " ".join(TEXTS * 3), *random_texts(20)]
    for text, whole in zip(texts, tokenizer.encode(texts), strict=True):
        rows = [ids for (ids,) in preprocessor.rows([text]) if ids]
        assert all(len(ids) <= 20 and preprocessor.mask_id not in ids for ids in rows)
        assert {(ids[0], ids[-1]) for ids in rows} <= {tuple(tokenizer.tokenize([""])[0].ids)}
        known = [
            [each for each in ids if each != tokenizer.special_ids.unknown]
            for ids in (whole, [each for ids in rows for each in ids[1:-1]])
        ]
        assert known[0] == known[1]


def test_what_a_step_hides_depends_on_the_seed_and_the_step_alone():
    preprocessor = MaskedPreprocessor(small_tokenizer("wordpiece"), 64)
    corpus = EncodedCorpus.in_memory([" ".join(TEXTS[:3])], preprocessor)  # One row
    (original,), batches = corpus[0], TokenBatches(corpus, 64, 0)
    found = [batches.at(step) for step in range(20)]
    assert len({inputs["mask_positions"].tobytes() for inputs, _ in found}) == 20
    for inputs, targets in found:
        ids, places = inputs["token_ids"][0].copy(), inputs["mask_positions"][0]
        assert len(places) == round(0.15 * (len(ids) - 2)) and min(places) > 0
        assert max(places) < len(ids) - 1
        ids[places] = targets[0]
        assert ids.tolist() == original.tolist()
    inputs, targets = TokenBatches(corpus, 64, 0, fixed_shapes=True).at(7)
    assert targets[targets >= 0].tolist() == found[7][1][0].tolist()
    assert_close(inputs["token_ids"], found[7][0]["token_ids"], 0)
    assert (TokenBatches(corpus, 64, 1).at(7)[1] != found[7][1]).any()


@torch.no_grad()
def test_the_score_is_the_loss_of_transformers_on_the_same_hidden_tokens(start, folder):
    theirs = transformers.BertForMaskedLM.from_pretrained(folder / "theirs")
    preprocessor, losses = MaskedPreprocessor(start.tokenizer, 64), []
    for ids, places, targets in preprocessor.fixed(preprocessor.rows(TEXTS)):
        logits = theirs(torch.tensor(ids[None]).long()).logits[0, places]
        losses += (-logits.log_softmax(1)[range(len(places)), targets]).tolist()
    found = start.evaluate([*TEXTS[::-1], " "])
    assert (found.loss, found.tokens) == (pytest.approx(np.mean(losses), 1e-5), len(losses))


@pytest.mark.slow
def test_a_run_lowers_its_held_out_loss_and_goes_back(adapted, config, capsys, tmp_path):
    scores = json.loads((config.output / "training.json").read_text())["validations"]
    assert min(scores.values())[0] < 0.75 * scores["step 0"][0]
    back = transformers.AutoModelForMaskedLM.from_pretrained(
        kt.export_transformers(adapted, tmp_path / "back")
    )
    ids = np.array([adapted.tokenizer.tokenize(TEXTS[:1])[0].ids])
    assert_same_logits(adapted.model, back, ids, ids > 0)
    assert main(["evaluate", str(config.output), "--text", str(config.text)]) == 0
    assert str(adapted.evaluate(kt.Corpus.from_text(config.text))) in capsys.readouterr().out
    for call, message in [
        (lambda: kt.Classifier.load(config.output), "an encoder to train further"),
        (lambda: kt.export_saved_model(adapted, tmp_path / "served"), "has no SavedModel"),
        (lambda: kt.export_ctranslate2(adapted, tmp_path / "engine"), "has no CTranslate2"),
    ]:
        with pytest.raises(kt.InputError, match=message):
            call()


@needs_tensorflow
@pytest.mark.slow
def test_a_run_resumes_exactly_after_sigkill(adapted, config, tmp_path, capsys):
    config, unbroken = dataclasses.replace(config, output=tmp_path / "run"), config.output
    options = json.dumps(dataclasses.asdict(config), default=str)
    assert (
        run([sys.executable, "-c", KILLED_RUN, options], check=False).returncode == -signal.SIGKILL
    )
    assert_close(kt.train(config).model.get_weights(), adapted.model.get_weights(), 0)
    assert "Resuming from step 10" in capsys.readouterr().out
    np.testing.assert_equal(last_checkpoint(config.output), last_checkpoint(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classify", "tag", "embed"])
def test_its_folder_starts_any_task_of_an_encoder(task, adapted, config, tmp_path):
    keys, answers = {
        "classify": (("text", "label"), ANIMALS),
        "tag": (("text", "label"), ENTITIES),
        "embed": (("anchor", "positive"), TEXTS[::-1]),
    }[task]
    table = save_records(tmp_path / "table.jsonl", keys, zip(TEXTS, answers, strict=True))
    files = {"output": tmp_path / "run", "init_from": config.output, "table": table}
    options = {"task": task, "steps": 1, "learning_rate": 1e-7, "tensorboard": False}
    tuned = kt.train(kt.TrainingConfig(**files, **options))
    assert (tuned.name, tuned.max_length) == (task, 64)
    assert_close(tuned.model.encoder.get_weights(), adapted.model.encoder.get_weights())


@pytest.mark.slow
def test_lora_trains_the_projections_and_the_head_of_a_table_of_texts(start, config, tmp_path):
    table = save_records(tmp_path / "t.jsonl", ("body", "label"), zip(TEXTS, ANIMALS, strict=True))
    start.save(tmp_path / "start")
    files = {"output": tmp_path / "run", "init_from": tmp_path / "start", "text": None}
    options = {"table": table, "columns": ("body",), "lora_rank": 2, "validation_split": None}
    tuned = kt.train(dataclasses.replace(config, **files, **options, task=None))
    assert tuned.evaluate(TEXTS).loss < 0.9 * start.evaluate(TEXTS).loss
    encoders = [each.model.encoder for each in (tuned, start)]
    assert_close(*(each.token_embedding.embeddings for each in encoders), 0)
    kernels = [each.encoder_layers[0].self_attention.value_dense.kernel for each in encoders]
    assert np.abs(np.subtract(*numpy(kernels))).max() > 1e-3


def first_model(parent, text):
    trainer, plan = planned(parent, task="masked", text=text)
    said = said_of_the_text(trainer, plan)
    return trainer.model(parent.tokenizer, dict(plan.model_arguments)), said


def test_a_parent_gets_the_head_that_its_import_left_behind_or_a_new_one(start, folder, tmp_path):
    source = shutil.copytree(folder / "theirs", tmp_path / "theirs")
    parent = kt.Embedder.from_pretrained(source)
    model, said = first_model(parent, folder / "text.txt")
    assert f"The head is that of {source}" in said
    assert_close(model.get_weights(), start.model.get_weights(), 0)

    shutil.rmtree(source)
    model, said = first_model(parent, folder / "text.txt")
    assert "gets a new one" in said and "no longer a folder" in said
    assert_close(model.encoder.get_weights(), start.model.encoder.get_weights(), 0)
    counts = np.bincount(start.tokenizer.encode([" ".join(TEXTS * 4)])[0], minlength=400)
    counts[start.special_ids] = 0
    odds = np.exp(numpy(model.output_bias.bias))
    assert_close(odds / odds.sum(), (counts + 0.5) / (counts + 0.5).sum())


def test_what_cannot_be_masked_is_refused_by_name(start, folder, tmp_path):
    files = start.tokenizer.files | {"tokenizer_config.json": b'{"pad_token": "[PAD]"}'}
    unmasked = kt.Embedder(kt.EmbeddingModel(start.model.encoder), JsonTokenizer(files))
    chats = save_records(tmp_path / "chats.jsonl", ("question", "answer"), [("Sky?", "Blue.")])
    for call, message in [
        (lambda: first_model(unmasked, folder / "text.txt"), "has no mask token"),
        (lambda: planned(start, table=chats), "plain texts.*`columns`"),
        (lambda: planned(start), "Give the text"),
        (lambda: planned(task="masked", text=folder / "text.txt"), "fine-tunes an encoder"),
        (lambda: start.evaluate("One text"), "must be a list"),
        (lambda: start.evaluate(["", "🐕"]), "no text"),
    ]:
        with pytest.raises(kt.InputError, match=message):
            call()


def test_a_stored_untied_model_gives_what_transformers_gave():

    stored = ROOT / "tests/fixtures/masked-v2"
    recorded = json.loads((stored / "outputs.json").read_bytes())
    model = keras.saving.load_model(stored / "untied.keras")
    assert_close(model(np.array(recorded["ids"])), np.array(recorded["logits"]), 1e-4)


@needs_tensorflow  # The run drops values, and each backend has its own draws.
@pytest.mark.slow
def test_a_stored_run_resumes_to_the_weights_that_it_reached(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures")
    output = shutil.copytree("masked-v2/run", tmp_path / "run")
    (output / "checkpoints/step-00000004.npz").unlink()
    (output / "model.keras").unlink()
    resumed, reached = (
        kt.train(kt.TrainingConfig(output=output, **STORED_RUN)),
        kt.load("masked-v2/run"),
    )
    assert "Resuming from step 2" in capsys.readouterr().out
    for weight, expected in zip(resumed.model.weights, reached.model.weights, strict=True):
        if not weight.path.endswith("key/bias"):  # Its gradient is rounding, which Adam magnifies.
            assert_close(weight, expected, 1e-4)
    scores = [
        json.loads((a / "training.json").read_text())
        for a in (output, ROOT / "tests/fixtures/masked-v2/run")
    ]
    assert_close(*(each["validations"]["step 4"] for each in scores), 1e-4)
