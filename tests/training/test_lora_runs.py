"""`train --lora-rank`: small checkpoints, the base that they need, and the adapter of a run."""

import json
import shutil

import keras
import numpy as np
import peft
import pytest
import torch
import transformers
from encoder_tasks import save_bert, save_records, stories
from generators import save_generator
from helpers import ROOT, assert_close, needs_tensorflow, numpy
from stored_models import ADAPTER_RUN

import keras_transformer as kt
from keras_transformer.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
FIXTURES = ROOT / "tests/fixtures"
IDS = np.random.default_rng(0).integers(4, 60, (2, 9))
SHORT = {"steps": 4, "checkpoint_every": 2, "warmup_steps": 0, "learning_rate": 0.02}
SHORT |= {"tensorboard": False, "lora_rank": 2}


def train(output, **options):
    return kt.train(kt.TrainingConfig(output=output, **options))


def their_logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor(IDS)).logits.numpy()


def test_a_stored_run_gives_the_adapter_that_is_merged_into_it(tmp_path):
    tuned, base = kt.load(FIXTURES / "lora-v3"), kt.load(FIXTURES / ADAPTER_RUN["init_from"])
    folder = tuned.save_adapter(tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["task_type"]) == (2, 3, "SEQ_CLS")
    model = base.model.with_labels(tuned.model.labels)
    kt.load_adapter(model, folder)
    assert_close(model(IDS), tuned.model(IDS), 1e-4)

    with pytest.raises(kt.InputError, match="has an adapter merged in"):
        tuned.load_adapter(folder)
    tuned.save(tmp_path / "copy")
    again = kt.load(tmp_path / "copy").save_adapter(tmp_path / "again")
    model = kt.load(FIXTURES / ADAPTER_RUN["init_from"]).model.with_labels(tuned.model.labels)
    kt.load_adapter(model, again)
    assert_close(model(IDS), tuned.model(IDS), 1e-4)

    tuned.model.set_weights([2 * each for each in tuned.model.get_weights()])
    with pytest.raises(kt.InputError, match="has changed since it was loaded"):
        tuned.save_adapter(tmp_path / "other")


def test_lora_on_a_classifiers_encoder_gives_an_adapter_with_the_head(tmp_path):
    model, other = (kt.load(FIXTURES / ADAPTER_RUN["init_from"]).model for _ in range(2))
    model.encoder.enable_lora(2)
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    kt.load_adapter(other, kt.save_adapter(model, tmp_path / "adapter"))
    assert_close(other(IDS), model(IDS), 1e-4)


@pytest.mark.slow
@needs_tensorflow
def test_a_stored_run_resumes_on_its_own_base_wherever_that_is(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(FIXTURES)
    folder = shutil.copytree("lora-v3", tmp_path / "run")
    (folder / "checkpoints/step-00000004.npz").unlink()
    (folder / "model.keras").unlink()
    other = kt.load(ADAPTER_RUN["init_from"])
    other.save(tmp_path / "moved")
    table = other.model.encoder.token_embedding.embeddings
    table.assign(numpy(table) * 1.02)
    other.save(tmp_path / "other")
    for change, message in [
        ({"init_from": tmp_path / "other"}, "has other weights than the run's base"),
        ({"init_from": tmp_path / "gone"}, "there is no model in .*gone. Its checkpoints hold"),
        ({"lora_alpha": 4}, "`lora_alpha` was 3"),
        ({"lora_targets": ("query",)}, "`lora_targets` was Wqkv"),
        ({"lora_targets": ("lm_head",)}, "`lora_targets` has 'lm_head'.*query, key"),
    ]:
        with pytest.raises(kt.InputError, match=message):
            train(folder, **ADAPTER_RUN | change)
    resumed = train(folder, **ADAPTER_RUN | {"init_from": tmp_path / "moved"})
    assert "Resuming from step 2" in capsys.readouterr().out
    assert_close(resumed.model.get_weights(), kt.load("lora-v3").model.get_weights(), 1e-4)


@pytest.mark.slow
def test_a_classifiers_run_goes_to_peft_and_comes_back_with_its_labels(tmp_path):
    save_bert(tmp_path / "theirs", "Model")
    rows = [row[:2] for row in stories()]
    table = save_records(tmp_path / "rows.jsonl", ("text", "label"), rows)
    assert main(["import", str(tmp_path / "theirs"), str(tmp_path / "base")]) == 0
    options = {"task": "classify", "table": table} | SHORT
    tuned = train(tmp_path / "run", init_from=tmp_path / "base", **options)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--format", "peft"]) == 0
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert_close(tuned.model(IDS), their_logits(theirs), 1e-4)
    assert main(["import", str(tmp_path / "out"), str(tmp_path / "back")]) == 0
    back = kt.load(tmp_path / "back")
    assert back.model.labels == tuned.model.labels
    assert_close(back.model(IDS), tuned.model(IDS), 1e-4)

    for number, changed in enumerate((tuned, back)):  # Neither is the checkpoint that it names.
        changed.model.enable_lora(2)
        with pytest.warns(UserWarning, match="The adapter names no base"):
            changed.save_adapter(tmp_path / str(number))


@pytest.mark.slow
def test_a_generator_trains_in_bfloat16_and_its_adapter_is_exact(tmp_path):
    save_generator("llama", tmp_path / "theirs")
    base = kt.Generator.from_pretrained(tmp_path / "theirs")
    base.save(tmp_path / "base")
    (tmp_path / "text.txt").write_text("The cats and the dogs.\n" * 50)
    options = {"text": tmp_path / "text.txt", "valid_text": tmp_path / "text.txt"} | SHORT
    options |= {"precision": "bfloat16", "lora_targets": ("q_proj", "v_proj"), "max_length": 32}
    tuned = train(tmp_path / "run", init_from=tmp_path / "base", **options)
    assert tuned.model.variable_dtype == "bfloat16"
    stored = np.load(tmp_path / "run/checkpoints/step-00000004.npz")
    weights = [stored[name] for name in stored if name.startswith("weights/")]
    assert len(weights) == 2 * 2 * 2 and all(each.dtype == "float32" for each in weights)

    before, folder = base.generate(["The"]), tuned.save_adapter(tmp_path / "adapter")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")
    base.load_adapter(folder)
    expected = their_logits(peft.PeftModel.from_pretrained(theirs, folder))
    assert_close(base.model(IDS), expected, 1e-4)
    assert_close(keras.ops.cast(tuned.model(IDS), "float32"), expected, 0.3)
    assert (
        before != base.generate(["The"]) == kt.Generator.from_pretrained(folder).generate(["The"])
    )
