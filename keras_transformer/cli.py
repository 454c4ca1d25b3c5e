"""The `keras-transformer` command: it parses and prints, and leaves the work to the library."""

import dataclasses
import functools
import json as json_module
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tqdm import tqdm

import keras_transformer as kt
from keras_transformer.data.lines import decode_lines
from keras_transformer.demo import run_demo
from keras_transformer.plots import save_figure
from keras_transformer.streaming import stream
from keras_transformer.training.config import TrainingConfig

_NAME = "keras-transformer"
Model = Annotated[
    Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL", help="A model folder.")
]


def demo(output: Path = Path("runs/demo")) -> None:
    """Train, evaluate and export a small model on a generated corpus.

    Args:
        output: The training folder.
    """
    run_demo(output)


def translate(
    model: Model,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    n_best: int | None = None,
    truncate: bool = False,
    encoding: str = "utf-8",
) -> None:
    """Translate standard input to standard output, line for line.

    Args:
        num_beams: 1 is greedy search. By default, the model's own setting.
        length_penalty: Higher values favour longer translations.
        n_best: Print so many lines for each input: its line number, a score and a translation.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
        encoding: The encoding of the input. The output is UTF-8.
    """
    search = functools.partial(
        kt.Translator.load(model).translate_n_best,
        n_best=1 if n_best is None else n_best,
        num_beams=num_beams,
        length_penalty=length_penalty,
        truncate=truncate,
    )
    search([])  # Refuses bad options before anything is typed.
    # Our own file object: Python aborts at exit while a thread is reading `sys.stdin`.
    source = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    quiet = source.isatty() or sys.stdout.isatty() or not sys.stderr.isatty()
    number = 0
    with tqdm(unit=" lines", disable=quiet, leave=False) as bar:
        for results in stream(search, decode_lines(source, "Standard input", encoding)):
            for hypotheses in results:
                number += 1
                for text, value in hypotheses:
                    print(text if n_best is None else f"{number}\t{value:.4f}\t{text}")
            sys.stdout.flush()
            bar.update(len(results))


def score(
    model: Model, source: Path, target: Path, truncate: bool = False, encoding: str = "utf-8"
) -> None:
    """Print each pair's log-probability over the length penalty.

    Args:
        source: Sentences, one a line.
        target: The translations to score, line for line.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
        encoding: The encoding of both files.
    """
    sources, targets = _both_sides(source, target, encoding)
    for value in kt.Translator.load(model).score(sources, targets, truncate=truncate):
        print(f"{value:.4f}")


def evaluate(
    model: Model,
    source: Path,
    target: Path,
    json: bool = False,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    truncate: bool = False,
    encoding: str = "utf-8",
) -> None:
    """Measure sacreBLEU, chrF and perplexity.

    Args:
        source: Sentences, one a line.
        target: Their reference translations, line for line.
        json: Print one JSON object.
        num_beams: 1 is greedy search. By default, the model's own setting.
        length_penalty: Higher values favour longer translations.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
        encoding: The encoding of both files.
    """
    sources, references = _both_sides(source, target, encoding)
    result = kt.Translator.load(model).evaluate(
        sources, references, num_beams=num_beams, length_penalty=length_penalty, truncate=truncate
    )
    if json:
        print(json_module.dumps(dataclasses.asdict(result)))
        return
    print(f"BLEU {result.bleu:.2f}  {result.signature}")
    print(f"chrF {result.chrf:.2f}  {result.chrf_signature}")
    print(f"Perplexity {result.perplexity:.2f}")


def export(
    model: Model,
    folder: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")],
    format: Literal["saved-model", "ctranslate2"] = "saved-model",
    quantization: Literal["float32", "int8"] = "float32",
) -> None:
    """Export for TF Serving or CTranslate2.

    Args:
        folder: Where to write. A SavedModel becomes the next numbered version in it.
        format: The engine to export for.
        quantization: The type of the weights, for CTranslate2.
    """
    if format == "saved-model" and quantization != "float32":
        raise kt.InputError("--quantization needs --format ctranslate2.")
    translator = kt.Translator.load(model)
    if format == "saved-model":
        print(kt.export_saved_model(translator, folder))
    else:
        print(kt.export_ctranslate2(translator, folder, quantization=quantization))


def attention(
    model: Model,
    text: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="TEXT")],
    output: Path,
    kinds: tuple[Literal["encoder", "decoder", "cross"], ...] = ("encoder", "decoder", "cross"),
    layers: tuple[int, ...] = (),
) -> None:
    """Draw where each layer and head looks while a sentence is translated.

    Args:
        text: A sentence of at most 64 tokens.
        output: The picture to write: .png, .pdf, .svg or .jpg.
        kinds: Which kinds of attention to draw.
        layers: Which layers to draw, counted from 1. By default, all.
    """
    figure = kt.plot_attention(kt.Translator.load(model), text, kinds=kinds, layers=layers)
    output.parent.mkdir(parents=True, exist_ok=True)
    save_figure(figure, output)


def _both_sides(source: Path, target: Path, encoding: str) -> tuple[list[str], list[str]]:
    pairs = list(kt.Corpus.from_files(source, target, encoding=encoding))
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": demo,
    "train": TrainingConfig,
    "translate": translate,
    "score": score,
    "evaluate": evaluate,
    "export": export,
    "attention": attention,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        result = tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog=_NAME, args=arguments, description=kt.__doc__
        )
        if isinstance(result, TrainingConfig):
            kt.train(result)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (kt.InputError, kt.TrainingError, OSError) as error:
        print(f"{_NAME}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    return 0
