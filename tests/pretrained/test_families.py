"""Each family against Transformers, on tiny random checkpoints."""

import sys
from unittest import mock

import huggingface_hub
import keras
import numpy as np
import pytest
import torch
from checkpoints import (
    CHECKPOINTS,
    assert_same_model,
    save_marian_tokenizer,
    save_random,
    with_config,
    with_weights,
)
from helpers import assert_close, length_mask, needs_tensorflow, own_tokenizer

import keras_transformer as kt
from keras_transformer.cli import main as cli

IDS, REAL = np.random.default_rng(0).integers(4, 60, (2, 40)), length_mask([40, 9], 40)
SHARED = "shared.weight"


@pytest.mark.matrix
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_outputs_and_greedy_tokens_are_those_of_transformers(name, tmp_path, monkeypatch):
    theirs = save_random(name, tmp_path)
    ours = kt.from_pretrained(tmp_path)
    assert_same_model(ours, theirs, IDS, REAL, 1e-4)
    ours.save(tmp_path / "copy.keras")
    for package in ("huggingface_hub", "safetensors"):
        monkeypatch.setitem(sys.modules, package, None)
    assert_close(
        keras.saving.load_model(tmp_path / "copy.keras").get_weights(), ours.get_weights(), 0
    )
    with pytest.raises(kt.InputError, match=r"needs huggingface_hub.*\[pretrained\]"):
        kt.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_in_half_precision_are_read(dtype, tmp_path):
    theirs = save_random("bert", tmp_path, dtype, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_model(kt.from_pretrained(tmp_path, dropout=0.0), theirs, IDS, REAL, 1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt2", with_config(model_type="mamba"), "family is 'mamba'.*t5, marian"),
        ("gpt2", with_config(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse"),
        ("gpt2", with_config(activation_function="quick_gelu"), "activation 'quick_gelu'"),
        ("gpt2", with_config(n_inner=8), "c_fc.weight does not fit"),
        ("llama", with_config(rope_parameters={"rope_type": "dynamic"}), "type = 'dynamic'"),
        ("bert", with_config(position_embedding_type="relative_key"), "position_embedding_type"),
        ("bart", with_config(decoder_ffn_dim=4), "decoder_ffn_dim = 4"),
        ("t5", with_config(num_layers=3), "has no encoder.block.2"),
        ("t5", with_weights(lambda w: w | {"adapter.weight": torch.ones(2)}), "no place.*adapter"),
        ("t5", with_weights(lambda w: {k: v.to(torch.int8) for k, v in w.items()}), "is I8"),
        ("t5", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "damaged"),
        ("t5", lambda f: (f / "model.safetensors").write_bytes(b"junk"), "safetensors.* damaged"),
        ("t5", with_weights(lambda w: w | {"decoder.embed_tokens.weight": -w[SHARED]}), "differ"),
        ("llama", with_config(rope_scaling={"type": "linear"}), "has no factor"),
        ("t5", lambda f: (f / "config.json").unlink(), "has no config.json"),
    ],
)
def test_what_cannot_be_imported_is_named(name, change, message, tmp_path):
    save_random(name, tmp_path)
    change(tmp_path)
    with pytest.raises(kt.InputError, match=message):
        kt.from_pretrained(tmp_path)


REFUSAL = mock.Mock(headers={}, status_code=403)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (lambda errors: errors.GatedRepoError("403", response=REFUSAL), "is gated"),
        (lambda errors: errors.LocalEntryNotFoundError("No route\nMore"), "Check the network"),
    ],
)
def test_a_failed_download_is_one_line_and_leaves_nothing(
    error, message, tmp_path, monkeypatch, capsys
):
    def fail(*_, **__):
        raise error(huggingface_hub.errors)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    assert cli.main(["import", "some/model", str(tmp_path / "model")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_a_name_fetches_only_the_files_in_use_and_all_from_one_commit(tmp_path, monkeypatch):
    save_random("bert", commit := tmp_path / "abc123")
    fetched = []

    def download(name, file, revision):
        if not (commit / file).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError("404", response=REFUSAL)
        fetched.append((file, revision))
        return commit / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    kt.from_pretrained("some/model")
    assert fetched[0] == ("config.json", None)
    assert set(fetched[1:]) == {("config.json", "abc123"), ("model.safetensors", "abc123")}
    (commit / "model.safetensors").unlink()
    with pytest.raises(kt.InputError, match="no weights in safetensors"):
        kt.from_pretrained("some/model")


def test_a_task_head_is_left_out_with_a_warning(tmp_path):
    save_random("bert", tmp_path)
    with_weights(lambda weights: weights | {"classifier.bias": torch.ones(2)})(tmp_path)
    with pytest.warns(UserWarning, match="classifier.bias"):
        kt.from_pretrained(tmp_path)
    with pytest.raises(kt.InputError, match="as a translator.*from_pretrained"):
        kt.Translator.from_pretrained(tmp_path)


def test_t5_starts_from_the_token_that_its_config_names(tmp_path):
    save_random("t5", tmp_path)
    with_config(decoder_start_token_id=0, pad_token_id=1, eos_token_id=2)(tmp_path)
    assert kt.from_pretrained(tmp_path).start_token_id == 0


@pytest.mark.parametrize("dtype", ["float16", "mixed_float16"])
def test_float16_is_refused_only_for_a_model_that_overflows(dtype, tmp_path):
    theirs = save_random("t5", tmp_path)
    late = {"decoder_input_ids": torch.tensor(IDS[:, :5])}
    expected = theirs(torch.tensor(IDS), **late).logits.detach().numpy()
    inputs = {"encoder_token_ids": IDS, "decoder_token_ids": IDS[:, :5]}
    assert_close(kt.from_pretrained(tmp_path, dtype=dtype)(inputs), expected, 0.05)
    with_weights(lambda w: {k: v * 500 if "Relu" in k else v for k, v in w.items()})(tmp_path)
    with pytest.raises(kt.InputError, match=f"overflow in {dtype}.*bfloat16"):
        kt.from_pretrained(tmp_path, dtype=dtype)


def assert_the_exports_agree(translator, texts, folder):
    import tensorflow as tf

    options = {"num_beams": 1, "max_new_tokens": 8}
    expected = translator.translate(texts, **options)
    served = tf.saved_model.load(kt.export_saved_model(translator, folder / "served", **options))
    assert [text.decode() for text in served.serve(texts)["translation"].numpy()] == expected
    engine = kt.load(kt.export_ctranslate2(translator, folder / "engine", **options))
    assert engine.translate(texts) == expected


@pytest.mark.slow
@needs_tensorflow
def test_marians_two_tokenizers_give_the_ids_of_vocab_json(pairs, tmp_path):
    save_random("marian", tmp_path)
    theirs = save_marian_tokenizer(tmp_path, pairs)
    kt.Translator.from_pretrained(tmp_path).save(tmp_path / "ours")
    translator, (sources, targets) = (
        kt.Translator.load(tmp_path / "ours"),
        zip(*pairs[:40], strict=True),
    )
    sources, targets = [*sources, ">>de<< two dogs", "dog ☃"], list(targets)
    assert [[*row, 0] for row in translator.tokenizer.encode(sources)] == theirs(sources).input_ids
    labels = theirs(text_target=targets).input_ids
    assert [[*row, 0] for row in translator.tokenizer.encode(targets, target=True)] == labels
    known = [[each for each in row if each != 1] for row in labels]
    assert translator.tokenizer.decode(known) == theirs.batch_decode(
        known, skip_special_tokens=True
    )
    assert_the_exports_agree(translator, [sources[0], ">>de<< Two dogs. Ten cats."], tmp_path)


@needs_tensorflow
@pytest.mark.slow
def test_t5_is_imported_fine_tuned_with_lora_and_exported(pairs, corpus, tmp_path, capsys):
    save_random("t5", tmp_path)
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    own_tokenizer([" ".join(pair) for pair in pairs], vocab_size=60, **ids).save(
        tmp_path / "spiece.model"
    )
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    assert cli.main(["import", str(tmp_path), str(tmp_path / "ours"), "--prefix", "sie hat "]) == 0
    start, sides = kt.Translator.load(tmp_path / "ours"), list(zip(*pairs[:5], strict=True))
    bare = kt.Translator(start.model, start.tokenizer, length_penalty=1.0)
    assert start.score(*sides) == bare.score(["sie hat " + text for text in sides[0]], sides[1])

    options = {
        "lora_rank": 2,
        "steps": 6,
        "warmup_steps": 0,
        "learning_rate": 0.02,
        "tensorboard": False,
    }
    files = {"source": corpus["source"], "target": corpus["target"]}
    tuned = kt.train(
        kt.TrainingConfig(output=tmp_path / "run", init_from=tmp_path / "ours", **files, **options)
    )
    assert sum(tuned.score(*sides)) > sum(start.score(*sides))
    assert_close(tuned.model.token_embedding.embeddings, start.model.token_embedding.embeddings, 0)
    assert (tuned.prefix, tuned.origin) == ("sie hat ", start.origin)
    assert {
        "name": str(tmp_path),
        "revision": None,
        "license": "mit",
    }.items() <= start.origin.items()
    assert_the_exports_agree(tuned, list(sides[0]), tmp_path)
