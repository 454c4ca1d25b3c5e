"""What a release stored opens in every later one. Never regenerate these files to pass a test."""

import json
import shutil

import keras
import numpy as np
import paper
import pytest
from helpers import ROOT, assert_close, needs_tensorflow
from serving import hexed, served
from stored_models import LORA_RUN, UNFINISHED_RUNS

import keras_transformer as kt

FIRST_MODEL = ROOT / "tests/fixtures/multi30k_en_de-v1"
RECORDED = json.loads((ROOT / "tests/fixtures/multi30k_en_de.json").read_bytes())
IMPORTED = ROOT / "tests/fixtures/imported-v2"
IMPORTED_OUTPUTS = json.loads((IMPORTED / "outputs.json").read_bytes())
TASKS = ROOT / "tests/fixtures/tasks-v2"
TRAINING_FOLDER = ROOT / "tests/fixtures/training-v1"
# A rate that drops nothing still gives the checkpoints their random state.
RUN = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8, "dropout": 1e-9}
RUN |= {"vocabulary_size": 320, "batch_tokens": 100, "steps": 8, "checkpoint_every": 4}
RUN |= {"warmup_steps": 2, "learning_rate": 0.02, "cooldown": 0.0, "consistency_weight": 0.0}
RUN |= {"num_beams": 4, "length_penalty": 0.6, "average_last": 5}
RUN |= {"table": TRAINING_FOLDER.with_name("pairs.tsv"), "tensorboard": False}
RUNS = {"training-v1": RUN, "training-v2": RUN | {"preset": "small", "protect": True}}


@pytest.mark.matrix
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_training_folder_resumes_to_the_model_that_it_reached(name, tmp_path, capsys):
    stored = TRAINING_FOLDER.with_name(name)
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "checkpoints/step-00000008.npz").unlink()
    (folder / "model.keras").unlink()
    resumed = kt.train(kt.TrainingConfig(output=folder, **RUNS[name]))
    assert "Resuming from step 4" in capsys.readouterr().out
    sides = list(zip(*kt.Corpus.from_table(RUN["table"]), strict=True))
    assert resumed.score(*sides) == pytest.approx(
        kt.Translator.load(stored).score(*sides), abs=1e-3
    )
    assert resumed.protect == kt.Translator.load(stored).protect == (name != "training-v1")


def test_a_stored_checkpoint_restores_each_dropout_seed_to_its_own_layer(tmp_path):
    """The resumed run above drops nothing, so it would not notice another order."""
    model = kt.Translator.load(TRAINING_FOLDER).model
    model.compile()
    kt.callbacks.Checkpoints(
        shutil.copytree(TRAINING_FOLDER / "checkpoints", tmp_path / "copy")
    ).restore(model)
    (encoder,), (decoder,) = model.encoder_layers, model.decoder_layers
    residuals = [
        encoder.self_attention_residual,
        encoder.feed_forward_residual,
        decoder.self_attention_residual,
    ]
    residuals += [decoder.cross_attention_residual, decoder.feed_forward_residual]
    dropouts = [*(residual.dropout for residual in residuals), model.embedding_dropout]
    stored = np.load(TRAINING_FOLDER / "checkpoints/step-00000008.npz")
    assert_close(
        [each.seed_generator.state for each in dropouts],
        [stored[f"random/{n}"] for n in range(6)],
        0,
    )


@pytest.mark.slow
@needs_tensorflow  # The run drops values, and each backend has its own draws.
def test_a_stored_lora_run_resumes_to_the_weights_that_it_reached(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures")
    folder = shutil.copytree("lora-v2", tmp_path / "run")
    (folder / "checkpoints/step-00000004.npz").unlink()
    (folder / "model.keras").unlink()
    files = {"output": folder, "init_from": "imported-v2/t5", "table": "pairs.tsv"}
    resumed = kt.train(kt.TrainingConfig(**files, **LORA_RUN))
    assert "Resuming from step 2" in capsys.readouterr().out
    reached = kt.Translator.load("lora-v2")
    assert_close(resumed.model.get_weights(), reached.model.get_weights(), 1e-4)
    assert (resumed.prefix, resumed.origin) == ("Der ", reached.origin)


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "classify" else pytest.mark.slow) for n in UNFINISHED_RUNS],
)
def test_an_interrupted_run_ends_where_its_release_ended_it(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures")
    folder = shutil.copytree(f"unfinished-v2/{name}", tmp_path / "run")
    resumed = kt.train(kt.TrainingConfig(output=folder, **UNFINISHED_RUNS[name]))
    assert "Resuming from step 3" in capsys.readouterr().out
    reached = list(np.load(f"unfinished-v2/{name}.npz").values())
    for weight, expected in zip(resumed.model.weights, reached, strict=True):
        if not weight.path.endswith("key/bias"):  # Its gradient is rounding, which Adam magnifies.
            assert_close(weight, expected, 1e-4)


@needs_tensorflow
@pytest.mark.slow
def test_a_stored_saved_model_answers_as_its_task_does():
    recorded = json.loads((TASKS / "outputs.json").read_bytes())
    request = {"text": hexed(recorded["texts"])}
    (answer,) = served([str(TASKS.with_name("saved-model-v2") / "1"), "serving_default", request])
    predictions = kt.load(TASKS / "classify").classify(recorded["texts"])
    assert answer["label"] == [each.label for each in predictions]
    assert_close(
        np.array(answer["scores"]), np.array([list(p.scores.values()) for p in predictions])
    )


@pytest.mark.parametrize("family", IMPORTED_OUTPUTS)
def test_a_stored_import_gives_its_recorded_ids_scores_and_translations(family):
    translator, recorded = kt.Translator.load(IMPORTED / family), IMPORTED_OUTPUTS[family]
    sources = recorded["sources"]
    assert [list(row) for row in translator.tokenizer.encode(sources)] == recorded["source_ids"]
    scores = translator.score(sources, recorded["targets"])
    assert scores == pytest.approx(recorded["scores"], abs=1e-3)
    assert translator.translate(sources, 2, max_new_tokens=8) == recorded["translations"]
    origin = {"name": f"tiny-{family}", "revision": None, "license": "mit"}
    assert origin.items() <= translator.origin.items()


def test_stored_tasks_give_what_transformers_gave_for_their_checkpoints():
    """A ModernBERT classifier, a RoBERTa tagger, an MPNet embedder with a projection, and a ViT."""
    recorded = json.loads((TASKS / "outputs.json").read_bytes())
    classifier, tagger, embedder = (kt.load(TASKS / name) for name in ("classify", "tag", "embed"))
    texts = recorded["texts"]
    assert classifier.labels == ["bad", "good", "süß"] and classifier.origin["license"] == "mit"
    assert (embedder.max_length, embedder.prompt) == (48, "the ")
    logits = [each.logits for each in classifier.classify(texts, texts[::-1])]
    assert_close(np.array(logits), np.array(recorded["logits"]), 1e-4)
    assert_close(embedder.embed(texts), np.array(recorded["embeddings"]), 1e-4)
    for found, expected in zip(tagger.tag(texts), recorded["entities"], strict=True):
        assert [each[:3] for each in found] == [tuple(each[:3]) for each in expected]
        assert_close([each.score for each in found], [each[3] for each in expected], 1e-4)
    vit, image = keras.saving.load_model(TASKS / "vit.keras"), np.linspace(-1, 1, 192)
    assert_close(vit(image.reshape(1, 8, 8, 3)), np.array(recorded["image_logits"]), 1e-4)


def test_a_stored_ctranslate2_export_gives_its_models_translations():
    engine, recorded = IMPORTED.with_name("ctranslate2-v2"), IMPORTED_OUTPUTS["marian"]
    found = kt.load(engine).translate_n_best(recorded["sources"], 1)
    assert [best.text for (best,) in found] == recorded["translations"]
    assert_close([best.score for (best,) in found], recorded["ctranslate2_scores"], 1e-3)


@pytest.fixture(scope="module")
def shipped():
    """The model that the first release included."""
    return kt.Translator.load(FIRST_MODEL)


def test_the_shipped_model_gives_its_recorded_translations_and_scores(shipped):
    sources, translations, scores = zip(*RECORDED, strict=True)
    assert shipped.translate(sources) == list(translations)
    assert shipped.score(sources, translations) == pytest.approx(scores, abs=1e-3)


def test_the_recorded_scores_follow_from_the_shipped_weights_by_the_papers_equations(shipped):
    start, end = 2, 3
    for source, translation, score in RECORDED:
        source_ids, target_ids = shipped.tokenizer.encode([source, translation])
        inputs = np.array([[*source_ids, end]]), np.array([[start, *target_ids]])
        weights = iter(shipped.model.get_weights())
        (logits,) = paper.transformer(weights, *inputs, num_layers=4, normalize_first=True)
        total = paper.log_softmax(logits)[np.arange(len(logits)), [*target_ids, end]].sum()
        assert total / ((5 + len(logits)) / 6) ** 1.5 == pytest.approx(score, abs=1e-3)
