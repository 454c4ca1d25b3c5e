"""The commands. Their arguments are the flags, and their docstrings the help."""

import dataclasses
import inspect
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from keras_transformer.cli.answering import Answerer, Files, answer_rows, standard_input
from keras_transformer.cli.converting import export, import_
from keras_transformer.cli.flags import UNPREFIXED, Model, Switch, flags_of, is_switch, taken_by
from keras_transformer.cli.loading import load_keras, open_task
from keras_transformer.errors import InputError
from keras_transformer.options.generation import GenerationOptions
from keras_transformer.options.groups import given_options
from keras_transformer.options.search import SearchOptions
from keras_transformer.options.training import TrainingConfig
from keras_transformer.tasks.task import (
    EvaluationFiles,
    evaluation_arguments,
)
from keras_transformer.tasks.translate.text.options import TextOptions
from keras_transformer.waiting import waiting

Format = Literal["tsv", "csv", "xlsx", "jsonl", "parquet", "tmx", "xliff", "po", "conll"]
TranslationFlags: Any = flags_of(SearchOptions, TextOptions)
GenerationFlags: Any = flags_of(GenerationOptions)
Input = Annotated[Files, UNPREFIXED]


def demo(output: Path = Path("runs/demo")) -> None:
    """Train, evaluate and export a small model on a generated corpus.

    Args:
        output: The training folder.
    """
    load_keras(trains=True)
    from keras_transformer.cli.demo import run_demo

    run_demo(output)


def train(config: TrainingConfig) -> None:
    load_keras(trains=True, allows_lanes=not config.use_xla)
    import keras_transformer as kt

    kt.train(config)


def translate(
    model: Model,
    n_best: int | None = None,
    truncate: bool = False,
    files: Input = Files(),
    flags: Annotated[TranslationFlags, UNPREFIXED] = TranslationFlags(),
) -> None:
    """Translate standard input line for line, or a table. An option left at None follows the model.

    Args:
        n_best: Print so many lines for each input: its line number, a score and a translation.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
    """
    from keras_transformer.cli.translating import table_answers, translate_lines

    options = dataclasses.asdict(flags)
    if not files.is_tabular:
        translate_lines(model, files, n_best, truncate, options)
    elif n_best is not None:
        raise InputError("`n_best` prints lines, so it cannot go with `table` or `output`.")
    else:
        answer_rows(files, lambda: table_answers(open_task(model, "translate"), truncate, options))


def classify(model: Model, pairs: Switch = None, files: Input = Files()) -> None:
    """Give a label and scores to each line of standard input, or to each row of a table.

    Args:
        pairs: Each line has two texts with a tab between, such as a query and a passage.
    """

    def answerer() -> Answerer:
        classifier = open_task(model, "classify", allows_lanes=not files.is_typed)
        return lambda *sides: [each._asdict() for each in classifier.classify(*sides)]

    answer_rows(files, answerer, pairs)


def tag(model: Model, files: Input = Files()) -> None:
    """Find the entities of each line of standard input, or of each row of a table."""

    def answerer() -> Answerer:
        tagger = open_task(model, "tag", allows_lanes=not files.is_typed)
        return lambda texts: [{"entities": [a._asdict() for a in b]} for b in tagger.tag(texts)]

    answer_rows(files, answerer)


def embed(model: Model, prompt_name: str | None = None, files: Input = Files()) -> None:
    """Give a vector to each line of standard input, or to each row of a table.

    Args:
        prompt_name: One of the model's named prompts, such as query, in place of its default.
    """

    def answerer() -> Answerer:
        embedder = open_task(model, "embed", allows_lanes=not files.is_typed)
        embedder.embed([], prompt_name)  # This refuses a wrong name before anything is typed.
        return lambda texts: [{"embedding": each} for each in embedder.embed(texts, prompt_name)]

    answer_rows(files, answerer, gives_vectors=True)


def generate(
    model: Model,
    chat: bool = False,
    system: str | None = None,
    prompt: str | None = None,
    json: bool = False,
    files: Input = Files(),
    flags: Annotated[GenerationFlags, UNPREFIXED] = GenerationFlags(),
) -> None:
    """Continue each line of standard input, or a table's rows, or chat. None follows the model.

    Args:
        chat: Each line is your next message in one conversation. In a table, each row is a chat.
        system: The system message of that conversation.
        prompt: Take this text, which may have several lines, in place of standard input.
        json: Work in batches, and print a JSON object a line. With chat, no line has a history.
    """
    from keras_transformer.cli import generating

    options = dataclasses.asdict(flags)
    GenerationOptions().overridden(**options)  # This refuses a wrong one before Keras loads.
    if system is not None and not chat:
        raise InputError("`system` needs `chat=True`.")
    if prompt is not None and (json or files.is_tabular):
        raise InputError("`json=True`, `table` and `output` take many texts: leave `prompt` out.")

    def opened() -> tuple[Any, Any]:
        generator = open_task(model, "generate", allows_lanes=False)
        return generator, generator.chat(system, **options) if chat else None

    if json or files.is_tabular:
        answer_rows(files, lambda: generating.answerer(*opened(), options))
        return
    generator, conversation = opened()
    if conversation and prompt is None and files.is_typed:
        generating.converse(conversation, generating.typed_lines(), at_terminal=True)
        return
    lines = standard_input(files.encoding) if prompt is None else [prompt]
    if conversation:
        generating.converse(conversation, lines, at_terminal=False)
    else:
        generating.continue_each(generator, lines, options)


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
    import keras_transformer as kt

    translator = open_task(model, "translate")
    pairs = list(kt.Corpus.from_files(source, target, encoding=encoding))
    sources, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    with waiting("Scoring"):
        values = translator.score(sources, targets, truncate=truncate)
    for value in values:
        print(f"{value:.4f}")


def evaluate(
    model: Model,
    source: Path | None = None,
    target: Path | None = None,
    table: Path | None = None,
    text: Path | None = None,
    max_length: int | None = None,
    columns: tuple[str, ...] | None = None,
    format: Format | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    quoted: bool | None = None,
    sheet: str | None = None,
    json: bool = False,
    confusion: Path | None = None,
    bleu_tokenizer: str | None = None,
    rouge: bool = False,
    truncate: bool = False,
    encoding: str = "utf-8",
    flags: Annotated[TranslationFlags, UNPREFIXED] = TranslationFlags(),
) -> None:
    """Measure BLEU, chrF and perplexity; accuracy and F1; recall, MRR and nDCG; or a correlation.

    An option left at None follows the model or the file.

    Args:
        source: Texts, one a line.
        target: Their reference translations or their labels, line for line.
        table: Instead of those, one file in any form that train reads.
        text: For a generator, plain text. Its chats go in a table.
        max_length: The most tokens that a generator reads at once.
        columns: Its texts, any second texts, and right answers, by name or by number from 1.
            For an embedder: two texts, then any negatives or a score.
        format: Its format, if its name does not tell.
        header: Whether its first row holds names, when columns are chosen by number.
        delimiter: Its separator, if it is no tab, or both comma and semicolon would fit.
        quoted: Whether a TSV's quotes wrap cells, as a spreadsheet's do, or are text.
        sheet: The sheet of a workbook that has several.
        json: Print one JSON object.
        confusion: Draw the confusion matrix into this .png, .pdf, .svg or .jpg.
        bleu_tokenizer: One of sacreBLEU's; by default the one for the references' language.
        rouge: Also give ROUGE-1, ROUGE-2 and ROUGE-L, as is usual for summaries.
        truncate: Cut a line that is over the limit of 1,024 tokens, instead of refusing it.
        encoding: The encoding of the files.
    """
    task = open_task(model)
    reading = {"format": format, "header": header, "delimiter": delimiter, "quoted": quoted}
    reading |= {"sheet": sheet, "encoding": encoding}
    files = EvaluationFiles(source, target, table, text, columns, reading)
    options = vars(flags) | {"bleu_tokenizer": bleu_tokenizer, "max_length": max_length}
    options |= {"rouge": rouge or None, "truncate": truncate or None}
    whose = f"for a model of the task {task.name}"
    options = taken_by(task.evaluate, options, whose, task.option_groups)
    with waiting("Evaluating"):
        result = task.evaluate(*evaluation_arguments(task, files), **options)
    print(dumps(given_options(dataclasses.asdict(result))) if json else result.report())
    if confusion:
        import keras_transformer as kt
        from keras_transformer.tasks.plots import save_figure

        save_figure(kt.plot_confusion(result), confusion)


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
    translator = open_task(model, "translate")
    import keras_transformer as kt
    from keras_transformer.tasks.plots import save_figure

    with waiting("Drawing"):
        figure = kt.plot_attention(translator, text, kinds=kinds, layers=layers)
    save_figure(figure, output)


COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": demo,
    "train": TrainingConfig,
    "import": import_,
    "translate": translate,
    "classify": classify,
    "tag": tag,
    "embed": embed,
    "generate": generate,
    "score": score,
    "evaluate": evaluate,
    "export": export,
    "attention": attention,
}


def flag_names(command: str) -> dict[str, bool]:
    """The arguments that are flags of a command, and whether each is a switch without a value."""
    parameters = dict(inspect.signature(COMMANDS[command]).parameters)
    for name in parameters.keys() & {"files", "flags"}:
        parameters |= inspect.signature(type(parameters.pop(name).default)).parameters
    return {
        name: is_switch(parameter.annotation)
        for name, parameter in parameters.items()
        if tyro.conf.Positional not in getattr(parameter.annotation, "__metadata__", ())
    }
