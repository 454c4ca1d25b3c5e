"""The commands. Their arguments are the flags, and their docstrings the help."""

import dataclasses
import functools
import inspect
import json as json_module
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tqdm import tqdm

import keras_transformer as kt
from keras_transformer.cli.demo import run_demo
from keras_transformer.translation.plots import save_figure
from keras_transformer_runtime.lines import decode_lines
from keras_transformer_runtime.options import takes
from keras_transformer_runtime.search_options import SearchOptions
from keras_transformer_runtime.streaming import stream

Model = Annotated[
    Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL", help="A model folder.")
]
Folder = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
with_search_flags = takes(SearchOptions, as_overrides=True)


def demo(output: Path = Path("runs/demo")) -> None:
    """Train, evaluate and export a small model on a generated corpus.

    Args:
        output: The training folder.
    """
    run_demo(output)


@with_search_flags
def translate(
    model: Model,
    n_best: int | None = None,
    truncate: bool = False,
    encoding: str = "utf-8",
    **options: Any,
) -> None:
    """Translate standard input to standard output, line for line. None follows the model.

    Args:
        n_best: Print so many lines for each input: its line number, a score and a translation.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
        encoding: The encoding of the input. The output is UTF-8.
    """
    search = functools.partial(
        kt.Translator.load(model).translate_n_best,
        n_best=1 if n_best is None else n_best,
        truncate=truncate,
        **options,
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


@with_search_flags
def evaluate(
    model: Model,
    source: Path,
    target: Path,
    json: bool = False,
    truncate: bool = False,
    encoding: str = "utf-8",
    **options: Any,
) -> None:
    """Measure sacreBLEU, chrF and perplexity. None follows the model.

    Args:
        source: Sentences, one a line.
        target: Their reference translations, line for line.
        json: Print one JSON object.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
        encoding: The encoding of both files.
    """
    sources, references = _both_sides(source, target, encoding)
    result = kt.Translator.load(model).evaluate(sources, references, truncate=truncate, **options)
    if json:
        print(json_module.dumps(dataclasses.asdict(result)))
        return
    print(f"BLEU {result.bleu:.2f}  {result.signature}")
    print(f"chrF {result.chrf:.2f}  {result.chrf_signature}")
    print(f"Perplexity {result.perplexity:.2f}")


@with_search_flags
def export(
    model: Model,
    folder: Folder,
    format: Literal["saved-model", "ctranslate2"] = "saved-model",
    quantization: Literal["float32", "int8"] = "float32",
    **options: Any,
) -> None:
    """Export for TF Serving or CTranslate2, with the model's search or the one given here.

    Args:
        folder: Where to write. A SavedModel becomes the next numbered version in it.
        format: The engine to export for.
        quantization: The type of the weights, for CTranslate2.
    """
    if format == "saved-model" and quantization != "float32":
        raise kt.InputError("`quantization` needs `format=ctranslate2`.")
    translator = kt.Translator.load(model)
    if format == "saved-model":
        print(kt.export_saved_model(translator, folder, **options))
    else:
        print(kt.export_ctranslate2(translator, folder, quantization=quantization, **options))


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
    "train": kt.TrainingConfig,
    "translate": translate,
    "score": score,
    "evaluate": evaluate,
    "export": export,
    "attention": attention,
}


def flag_names(command: str) -> dict[str, bool]:
    """The arguments that are flags of a command, and whether each is a switch without a value."""
    return {
        name: parameter.annotation is bool
        for name, parameter in inspect.signature(COMMANDS[command]).parameters.items()
        if tyro.conf.Positional not in getattr(parameter.annotation, "__metadata__", ())
    }
