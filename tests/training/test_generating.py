"""`train --task generate`, from nothing and from an imported model."""

import json
import math
import shutil

import numpy as np
import pytest
from generators import assistant, save_generator, their_texts, user
from helpers import ROOT, SMALL_MODEL, assert_close, needs_tensorflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_transformer as kt

VERSE = "ROMEO:\n\tTwo  spaces, then a blank line.\n\nJULIET:\nÉté!\n\n"
FROM_NOTHING = SMALL_MODEL | {"task": "generate", "max_length": 32, "batch_tokens": 256}
FROM_NOTHING |= {"hidden_dim": 32, "learning_rate": 0.02, "steps": 60, "checkpoint_every": 30}


def train(output, **options):
    return kt.train(kt.TrainingConfig(output=output, **options))


def events(folder):
    return EventAccumulator(str(folder)).Reload()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "play.txt").write_text(VERSE * 100, "utf-8")
    chats = [{"messages": [user(word), assistant("Yes.")]} for word in "a b cats dogs".split()]
    chats += [{"messages": [user("Q" * 2000), assistant("No.")]}]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return folder


@pytest.fixture(scope="module")
def run(files):
    return train(files / "run", text=files / "play.txt", **FROM_NOTHING)


def test_a_model_from_nothing_writes_spaces_and_line_breaks(run):
    start, rest = VERSE.split("\n", 1)
    assert run.generate([start], stop="ROMEO", max_new_tokens=28) == [f"\n{rest}"]
    assert run.context_length == 32 and run.chat_template is None


def test_tensorboard_has_perplexity_and_samples_without_validation_text(run, files):
    curves = events(files / "run/logs/train")
    loss, perplexity = (curves.Scalars(tag)[-1].value for tag in ("loss", "perplexity"))
    assert perplexity == pytest.approx(math.exp(loss), 1e-5)
    samples = events(files / "run/logs/samples").Tensors("samples")
    assert [each.step for each in samples] == [30, 60]
    assert b"<br>JULIET" in samples[-1].tensor_proto.string_val[0]


def test_a_resumed_run_ends_as_one_that_never_stopped(run, files, tmp_path):
    shutil.copytree(files / "run", tmp_path / "run")
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    shutil.rmtree(tmp_path / "run/cache")
    resumed = train(tmp_path / "run", text=files / "play.txt", tensorboard=False, **FROM_NOTHING)
    assert_close(resumed.model.get_weights(), run.model.get_weights(), 0)


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.filterwarnings("error:.*not the model that this run began from")
def test_lora_teaches_a_plain_model_to_chat_and_transformers_agrees(files, tmp_path, capsys):
    save_generator("llama", tmp_path / "theirs", template=None, eos_token_id=0)
    kt.Generator.from_pretrained(tmp_path / "theirs").save(tmp_path / "parent")
    options = {"table": files / "chats.jsonl", "valid_table": files / "chats.jsonl"}
    options |= {"init_from": tmp_path / "parent", "lora_rank": 4, "learning_rate": 0.05}
    options |= {"steps": 60, "checkpoint_every": 30, "average_last": 1}
    tuned, prompts = train(tmp_path / "run", **options), [[user("cats")], "The"]
    printed = capsys.readouterr().out
    assert "1 longer than 96 tokens" in printed and "Validation leaves out 1" in printed
    before, *_, after = (a.value for a in events(tmp_path / "run/logs/validation").Scalars("loss"))
    assert after < before - 1 and tuned.end_token_ids == (0, 2)
    folder = kt.export_transformers(tuned, tmp_path / "back")
    assert tuned.generate(prompts) == their_texts(folder, prompts)
    last = max((tmp_path / "run/checkpoints").iterdir())
    expected = [array for name, array in np.load(last).items() if name != "base"]
    last.unlink()
    assert train(tmp_path / "run", **options).chat_template
    assert "Resuming from step 30" in capsys.readouterr().out
    assert_close([array for name, array in np.load(last).items() if name != "base"], expected, 1e-4)


@pytest.mark.slow
@needs_tensorflow
def test_a_stored_run_resumes_to_the_model_that_it_holds(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/generator-v2", tmp_path / "run")
    expected = kt.load(folder).model.get_weights()
    max((folder / "checkpoints").iterdir()).unlink()
    options = json.loads((folder / "outputs.json").read_text())["options"]
    resumed = train(folder, text=folder / "play.txt", table=folder / "chats.jsonl", **options)
    assert_close(resumed.model.get_weights(), expected, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocabulary_size": 100}, "the bytes and the end token need 257"),
        ({"vocabulary_size": 9000}, "this text has just"),
    ],
)
def test_a_vocabulary_that_the_text_cannot_give_is_refused(options, message, files, tmp_path):
    with pytest.raises(kt.InputError, match=message):
        train(tmp_path, **FROM_NOTHING | {"text": files / "play.txt"} | options)
