import json
import shutil

import keras
import numpy as np
import pytest
from helpers import (
    SMALL_RUN,
    assert_close,
    flags,
    needs_tensorflow,
    run_program,
    small_model,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import keras_transformer as kt
from keras_transformer.cli import main as cli
from keras_transformer.tasks.translate.evaluation import Evaluation
from keras_transformer.training.tensorboard_files import EventLog


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def test_the_model_has_learned_and_is_the_best_by_validation(trained, translator, pairs):
    scores = json.loads((trained / "training.json").read_text())["validations"]
    assert list(scores) == ["step 200", "step 400", "the average of steps 200, 400"]
    result = translator.evaluate(*zip(*pairs[:20], strict=True), num_beams=1)
    assert result.bleu > 50
    assert result.bleu == pytest.approx(max(bleu for bleu, _ in scores.values()))


def test_tensorboard_gets_curves_by_step_translations_and_pictures(trained):
    training, validation = events(trained / "logs/train"), events(trained / "logs/validation")
    assert set(training.Tags()["scalars"]) == {
        "loss",
        "accuracy",
        "learning_rate",
        "tokens_per_second",
    }
    losses = training.Scalars("loss")
    assert [point.step for point in losses] == list(range(20, 401, 20))
    assert losses[-1].value < losses[0].value / 2
    assert training.Scalars("learning_rate")[0].value == pytest.approx(0.015 * 21 / 40)
    for tag in ("bleu", "perplexity"):
        assert [point.step for point in validation.Scalars(tag)] == [200, 400]
    assert b"Reference" in validation.Tensors("translations")[0].tensor_proto.string_val[0]
    picture = events(trained / "logs/attention").Images("attention/cross")[-1]
    assert picture.encoded_image_string.startswith(b"\x89PNG")


def test_text_stays_text_in_tensorboard(tmp_path):
    import lxml.html

    text = r"a|b *c* _d_ <b>e</b> [f](g) `h` &amp; \ # ~~i~~"
    EventLog(tmp_path).table(1, "table", ["one", "two"], [[text, "x\ny"]])
    markdown = events(tmp_path).Tensors("table")[0].tensor_proto.string_val[0]
    page = lxml.html.fromstring(markdown_to_safe_html(markdown))
    assert [list(cell.itertext()) for cell in page.iter("td")] == [[text], ["x", "y"]]


@pytest.mark.slow
@needs_tensorflow
def test_callbacks_serve_a_users_fit(pairs, tokenizer, tmp_path):
    model = small_model(400)
    model.compile(keras.optimizers.SGD(0.0), label_smoothing=0.0)
    data = kt.translation_dataset(pairs[:30], tokenizer, batch_tokens=100)
    callbacks = [
        kt.callbacks.TensorBoard(tmp_path, every=len(data)),
        kt.callbacks.Bleu(pairs[:30], tokenizer, log_dir=tmp_path),
        kt.callbacks.AttentionImages("dogs", tokenizer, tmp_path),
    ]
    history = model.fit(data, callbacks=callbacks, shuffle=False, verbose=0).history
    assert np.log(history["val_perplexity"]) == pytest.approx(history["loss"], rel=1e-4)
    assert events(tmp_path / "train").Scalars("loss")[0].value == pytest.approx(
        history["loss"][0], rel=1e-4
    )
    assert len(events(tmp_path / "attention").Tags()["images"]) == 3


@pytest.mark.slow
def test_patience_stops_early_and_keeps_the_best(corpus, tmp_path, monkeypatch, capsys):
    scores = iter([10, 30, 20, 25, 29])
    monkeypatch.setattr(
        kt.Translator, "evaluate", lambda *_, **__: Evaluation(next(scores), 0, 1, "", "")
    )
    config = kt.TrainingConfig(
        output=tmp_path, steps=50, checkpoint_every=2, patience=2, **corpus, **SMALL_RUN
    )
    for _ in range(2):  # The same command does not take the stopped run up again.
        model = kt.train(config).model
        assert "Stopping early" in capsys.readouterr().out
        assert max(tmp_path.glob("checkpoints/*")).name == "step-00000008.npz"
        assert_close(
            model.weights[0], np.load(tmp_path / "checkpoints/step-00000004.npz")["weights/0"], 0
        )


def test_the_best_model_is_not_overwritten_by_resuming_without_validation(
    trained, corpus, tmp_path
):
    folder = shutil.copytree(trained, tmp_path / "copy")
    options = SMALL_RUN | {"hidden_dim": 32, "intermediate_dim": 64, "dropout": 0.0}
    options |= {"source": corpus["source"], "target": corpus["target"], "batch_tokens": 400}
    with pytest.raises(kt.InputError, match="chosen by validation"):
        kt.train(kt.TrainingConfig(output=folder, **options))
    assert (folder / "model.keras").read_bytes() == (trained / "model.keras").read_bytes()


@pytest.mark.slow
def test_init_from_continues_a_model_on_new_text(trained, translator, tmp_path):
    table = tmp_path / "new.csv"
    table.write_text("I have seen two dogs.,Zwei Hunde!\n")
    options = {
        "table": table,
        "init_from": trained,
        "tensorboard": False,
        "warmup_steps": 0,
        "learning_rate": 1e-3,
    }
    tuned = kt.train(kt.TrainingConfig(output=tmp_path / "tuned", epochs=3, **options))
    pair = (["I have seen two dogs."], ["Zwei Hunde!"])
    assert tuned.score(*pair) > translator.score(*pair)
    assert_close(tuned.model.get_weights(), translator.model.get_weights(), 0.01)


@pytest.mark.slow
def test_learned_positions_train_with_a_users_tokenizer(corpus, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "own.model")
    options = (
        corpus
        | SMALL_RUN
        | {"output": tmp_path / "run", "steps": 2, "tokenizer": tmp_path / "own.model"}
    )
    assert cli.main(["train", *flags(options), "--positions", "learned"]) == 0
    translator = kt.Translator.load(tmp_path / "run")
    assert translator.model.positions == "learned"
    assert translator.tokenizer.model_proto == tokenizer.model_proto


@pytest.mark.slow
def test_train_runs_on_jax_without_tensorflow(corpus, tmp_path):
    options = corpus | SMALL_RUN | {"output": tmp_path, "steps": 3, "tensorboard": True}
    options |= {"consistency_weight": 1.0, "consistency_start": 2}
    run_program(
        "train_without_tensorflow.py",
        json.dumps(options, default=str),
        environment={"KERAS_BACKEND": "jax"},
    )
    assert int(np.load(tmp_path / "checkpoints/step-00000003.npz")["optimizer/0"]) == 3
    assert kt.Translator.load(tmp_path).translate(["dogs"])[0]


@pytest.mark.slow
def test_init_from_takes_another_preset_and_block_size(trained, corpus, tmp_path):
    options = {"preset": "base", "attention_block_size": 4, "steps": 1, "batch_tokens": 50}
    files = {"source": corpus["source"], "target": corpus["target"], "tensorboard": False}
    model = kt.train(
        kt.TrainingConfig(output=tmp_path, init_from=trained, **files, **options)
    ).model
    assert (model.recipe, model.attention_block_size) == ("base", 4)


@pytest.mark.slow
def test_a_finished_run_takes_new_search_settings_and_mends_a_cut_model(
    trained, translator, corpus, tmp_path
):
    folder = shutil.copytree(trained, tmp_path / "copy")
    options = corpus | SMALL_RUN | {"hidden_dim": 32, "intermediate_dim": 64, "dropout": 0.0}
    options |= {"output": folder, "batch_tokens": 400, "steps": 400, "checkpoint_every": 200}
    assert kt.train(kt.TrainingConfig(num_beams=2, **options)).num_beams == 2
    (folder / "model.keras").write_bytes((trained / "model.keras").read_bytes()[:999])
    assert_close(
        kt.train(kt.TrainingConfig(**options)).model.get_weights(), translator.model.get_weights()
    )


@pytest.mark.slow
def test_validation_beams_rank_by_that_search_and_start_the_ranking_afresh(
    trained, corpus, pairs, tmp_path, capsys
):
    folder = shutil.copytree(trained, tmp_path / "run")
    options = SMALL_RUN | {"hidden_dim": 32, "intermediate_dim": 64, "dropout": 0.0}
    options |= {"steps": 400, "checkpoint_every": 200, "batch_tokens": 400, "validation_beams": 3}
    translator = kt.train(kt.TrainingConfig(output=folder, **corpus, **options))
    assert "BLEU (3 beams)" in capsys.readouterr().out
    scores = json.loads((folder / "training.json").read_text())["validations"]
    assert "step 200" not in scores
    result = translator.evaluate(*zip(*pairs[:20], strict=True), num_beams=3)
    assert result.bleu == pytest.approx(max(bleu for bleu, _ in scores.values()))
