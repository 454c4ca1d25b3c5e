import json
import os
import pty
import re
import subprocess
import sys

import pytest
from helpers import COMMAND, ROOT, SMALL_RUN, flags, needs_tensorflow, run

from keras_transformer.cli import main as cli
from keras_transformer.cli.loading import load_keras


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command in this process. Returns its status, output and error output."""

    def command(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            status = cli.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return command


@pytest.mark.slow
def test_translate_gives_a_line_for_each_line_and_no_chatter(trained, translator):
    lines = [
        "I have seen two dogs.",
        "",
        "She has\u2028counted\rten cats.",
        "Can you paint six books?",
    ] * 300
    result = run(
        [*COMMAND, "translate", trained],
        input="\ufeff" + "\r\n".join(lines),
        environment={"LC_ALL": "C"},
    )
    # Python reads the command's output with universal newlines, so a lone CR arrives as LF.
    assert result.stdout == "\n".join([*translator.translate(lines), ""]).replace("\r", "\n")
    waits = ("Loading Keras...", f"Loading the model in {trained}...")
    assert set(result.stderr.splitlines()) <= {*waits, "Working on the first texts..."}


@pytest.mark.slow
def test_a_line_typed_at_a_terminal_is_answered_at_once(trained, translator):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "translate", trained], stdin=terminal, stdout=subprocess.PIPE
    ) as process:
        os.write(keyboard, b"I have seen two dogs.\n")
        answer = process.stdout.readline().decode()
        os.write(keyboard, b"\x04")
    assert answer == translator.translate(["I have seen two dogs."])[0] + "\n"
    assert process.returncode == 0


def test_n_best_and_score(command, trained, corpus, translator, pairs):
    _, output, _ = command("translate", trained, "--n-best", 2, stdin=b"two dogs\n\n")
    first, second = translator.translate_n_best(["two dogs"], 2)[0]
    rows = [f"1\t{each.score:.4f}\t{each.text}" for each in (first, second)]
    assert output.splitlines() == [*rows, "2\t0.0000\t"]
    _, output, _ = command(
        "score", trained, "--source", corpus["valid_source"], "--target", corpus["valid_target"]
    )
    expected = translator.score(*zip(*pairs[:20], strict=True))
    assert [float(line) for line in output.split()] == pytest.approx(expected, abs=1e-4)


def test_evaluate_prints_json(command, trained, corpus, translator, pairs):
    files = ("--source", corpus["valid_source"], "--target", corpus["valid_target"])
    printed = json.loads(command("evaluate", trained, *files, "--json")[1])
    assert {"bleu", "chrf", "perplexity", "signature"} <= printed.keys()
    assert printed["bleu"] == translator.evaluate(*zip(*pairs[:20], strict=True)).bleu


@pytest.mark.slow
def test_attention_and_export_write_their_files(command, trained, tmp_path):
    assert command("attention", trained, "two $dogs_", "--output", tmp_path / "new/map.png")[0] == 0
    assert (tmp_path / "new/map.png").read_bytes().startswith(b"\x89PNG")
    assert command("export", trained, tmp_path / "engine", "--format", "ctranslate2")[0] == 0
    assert (tmp_path / "engine/model.bin").exists()
    assert (
        "not empty" in command("export", trained, tmp_path / "engine", "--format", "ctranslate2")[2]
    )


def assert_refused(result, message):
    status, _, error = result
    assert status == 1 and error.count("\n") == 1
    assert re.search(message, error), error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "missing.txt"}, "missing.txt does not exist"),
        ({"source": "empty.txt"}, "empty.txt is empty"),
        ({"source": "short.txt"}, "short.txt has 2 lines but .* has 1180"),
        ({"valid_source": "short.txt"}, "short.txt has 2 lines but .* has 20"),
        ({"vocabulary_size": 30000}, "30000 is too large"),
        ({"num_heads": 3}, "3 heads do not divide 16"),
        ({"steps": 5, "epochs": 1}, "Give --steps or --epochs, not both"),
        ({"hidden_dim": 10**9}, "--hidden-dim must be"),
        ({"accumulation_steps": 10**9}, "--accumulation-steps.*Lower"),
        ({"output": "gs://bucket/run"}, "is a URL"),
        ({"lora_rank": 2}, "--lora-rank needs.*--init-from"),
        ({"dropout": 2}, "dropout"),
        ({"output": "."}, "not a training folder"),
        ({"output": "short.txt"}, "not a training folder"),
        ({"validation_beams": 0}, "--validation-beams"),
        ({"init_from": "."}, "not a model folder"),
    ],
    ids=str,
)
def test_train_refuses_in_one_line_and_leaves_nothing(
    changes, message, command, corpus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("a\nb\n")
    assert_refused(
        command("train", *flags(corpus | SMALL_RUN | {"output": "run"} | changes)), message
    )
    assert {file.name for file in tmp_path.iterdir()} == {"empty.txt", "short.txt", "stdin"}


@pytest.mark.parametrize(
    ("options", "stdin", "message"),
    [
        ([], b"\n" * 1500 + b"dogs " * 1025, "Line 1501 .* 1024 tokens.*--truncate"),
        ([], b"dogs\ncaf\xe9\n", "Standard input, line 2.*--encoding"),
        (["--num-beams", 0], b"", "--num-beams must be"),
        (["--n-best", 100000], b"", "--n-best must be"),
    ],
    ids=["long", "encoding", "beams", "n-best"],
)
def test_translate_refuses_in_one_line(options, stdin, message, command, trained):
    assert_refused(command("translate", trained, *options, stdin=stdin), message)


def test_a_folder_that_is_no_model_is_refused(command, tmp_path):
    assert_refused(command("translate", tmp_path), "not a model folder: it has no translator.json")


def test_importing_the_layers_loads_no_pipeline_package():
    check = "import sys, keras_transformer; print([m for m in sys.argv[1:] if m in sys.modules])"
    packages = ["tensorflow_text", "tensorflow_datasets", "sentencepiece", "sacrebleu", "tyro"]
    assert run([sys.executable, "-c", check, *packages]).stdout == "[]\n"


@needs_tensorflow
@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT])
    (wheel,) = tmp_path.glob("*.whl")
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel])
    assert (tmp_path / "site/keras_transformer/py.typed").exists()
    result = run(
        [tmp_path / "site/bin/keras-transformer", "demo"],
        cwd=tmp_path,
        environment={"PYTHONPATH": str(tmp_path / "site")},
    )
    assert float(re.search(r"^BLEU (\S+)$", result.stdout, re.M)[1]) > 90
    assert (tmp_path / "runs/demo/saved_model/1/saved_model.pb").exists()


def test_search_options_are_flags(command, trained):
    options = ("--target-prefix", "Sie", "--max-new-tokens", 2, "--repetition-penalty", 1.2)
    output = command("translate", trained, *options, stdin=b"I have seen two dogs.")[1]
    assert re.fullmatch(r"Sie \w+\n", output)


@pytest.mark.parametrize(
    ("trains", "given", "expected"),
    [(True, {}, "1"), (False, {}, "0"), (True, {"TF_ENABLE_ONEDNN_OPTS": "0"}, "0")],
)
def test_the_launcher_sets_variables_unless_the_user_has(trains, given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.delitem(sys.modules, "keras")
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    load_keras(trains=trains)
    assert os.environ["TF_ENABLE_ONEDNN_OPTS"] == expected
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.parametrize("bad", [b"caf\xe9", b"dogs " * 1025], ids=["byte", "long"])
def test_the_lines_before_a_bad_one_are_written(bad, command, trained, translator):
    status, output, _ = command("translate", trained, stdin=b"two dogs\n" + bad + b"\n")
    assert (status, output) == (1, translator.translate(["two dogs"])[0] + "\n")


@pytest.mark.slow
def test_a_folder_of_format_1_gets_one_hint(command):
    folder, text = ROOT / "tests/fixtures/training-v1", b"A dog. A cat.\nTwo. Three.\n"
    (hint,) = command("translate", folder, stdin=text)[2].splitlines()
    assert hint.endswith("try --split-sentences.")
    _, output, error = command(
        "translate", folder, "--no-split-sentences", "--protect", stdin=text + b"42"
    )
    assert output.endswith("\n42\n") and not error


def test_a_closed_output_is_one_line(command, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert_refused(command("translate", trained), "output is closed")
