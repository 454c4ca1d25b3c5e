"""The commands. Their arguments are the flags, and their docstrings the help."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from keras_transformer.cli.answering import Answerer, Files, answer_rows, standard_input
from keras_transformer.cli.flags import Switch, flags_of, is_switch
from keras_transformer.cli.loading import load_keras, open_task
from keras_transformer.data.lines import decode_lines
from keras_transformer.errors import InputError
from keras_transformer.files import has_content, local_path
from keras_transformer.options.generation import GenerationOptions
from keras_transformer.options.groups import given_options, names_of
from keras_transformer.options.search import SearchOptions
from keras_transformer.options.training import TrainingConfig
from keras_transformer.tasks.task import (
    TASKS,
    EvaluationFiles,
    evaluation_arguments,
    load_model_folder,
    task_class,
)
from keras_transformer.tasks.translate.text.options import TextOptions

Model = Annotated[
    Path,
    tyro.conf.Positional,
    tyro.conf.arg(metavar="MODEL", help="A model folder, or an export of one."),
]
Folder = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
Format = Literal["tsv", "csv", "xlsx", "jsonl", "parquet", "tmx", "xliff", "po", "conll"]
TaskName: Any = Literal[tuple(TASKS)]
TranslationFlags: Any = flags_of(SearchOptions, TextOptions)
GenerationFlags: Any = flags_of(GenerationOptions)
AllFlags: Any = flags_of(SearchOptions, TextOptions, GenerationOptions)
_UNPREFIXED = tyro.conf.arg(name="")
Input = Annotated[Files, _UNPREFIXED]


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
    flags: Annotated[TranslationFlags, _UNPREFIXED] = TranslationFlags(),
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
    flags: Annotated[GenerationFlags, _UNPREFIXED] = GenerationFlags(),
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


def import_(
    name: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="NAME")],
    folder: Folder,
    task: TaskName | None = None,
    revision: str | None = None,
    labels: tuple[str, ...] | None = None,
    prefix: str = "",
    source_language: str | None = None,
    target_language: str | None = None,
    split_sentences: Switch = None,
    protect: Switch = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
) -> None:
    """Make a model folder of a checkpoint of Hugging Face Transformers, or of PEFT's adapter.

    Args:
        name: Its name on the Hugging Face Hub, or its folder.
        folder: Where to write: a new or empty folder.
        task: What the model is to do; by default what the checkpoint was made for.
        revision: A branch, tag or commit on the Hub.
        labels: To classify or tag: give the encoder a new, untrained head for these.
        prefix: What T5 needs before each text, such as "translate English to German: ".
        source_language: The language of the texts; by default the checkpoint's, or English.
        target_language: The language that a multilingual model writes, unless told otherwise.
        split_sentences: Translate a line sentence by sentence. By default on for Marian, for
            a multilingual model, and for a prefix that says "translate".
        protect: Keep placeholders, tags, links, code, emoji and numbers. The same default.
        dtype: To generate: the type in which the weights are loaded, stored and run.
    """
    if has_content(local_path(folder)):
        raise InputError(f"{folder} is not empty. Choose a new folder for the model.")
    load_keras()
    from keras_transformer.pretrained.checkpoint import Checkpoint
    from keras_transformer.pretrained.heads import task_to_import
    from keras_transformer.pretrained.repository import licence_notice

    options = {
        "labels": labels,
        "prefix": prefix or None,
        "source_language": source_language,
        "target_language": target_language,
        "split_sentences": split_sentences,
        "protect": protect,
        "dtype": dtype,
    }
    kind: Any = task_class(task or task_to_import(Checkpoint(name, revision), labels is not None))
    options = _taken_by(kind.from_pretrained, options, f"of `task={kind.name}`", kind.option_groups)
    imported = kind.from_pretrained(name, revision=revision, **options)
    imported.save(folder)
    print(f"Imported {name} into {folder}. Its licence: {imported.origin['license']}")
    if notice := licence_notice(imported.origin["license"]):
        print(notice)
    print(imported.describe())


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
    for value in translator.score(sources, targets, truncate=truncate):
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
    flags: Annotated[TranslationFlags, _UNPREFIXED] = TranslationFlags(),
) -> None:
    """Measure BLEU, chrF and perplexity; or accuracy and each label's F1; or a correlation.

    An option left at None follows the model or the file.

    Args:
        source: Texts, one a line.
        target: Their reference translations or their labels, line for line.
        table: Instead of those, one file in any form that train reads.
        text: For a generator, plain text. Its chats go in a table.
        max_length: The most tokens that a generator reads at once.
        columns: Its texts, any second texts, and right answers, by name or by number from 1.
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
    whose = f"for a model that is to {task.name}"
    options = _taken_by(task.evaluate, options, whose, task.option_groups)
    result = task.evaluate(*evaluation_arguments(task, files), **options)
    print(dumps(given_options(dataclasses.asdict(result))) if json else result.report())
    if confusion:
        import keras_transformer as kt
        from keras_transformer.tasks.plots import save_figure

        save_figure(kt.plot_confusion(result), confusion)


def export(
    model: Model,
    folder: Folder,
    format: Literal["saved-model", "ctranslate2", "transformers", "peft"] = "saved-model",
    quantization: Literal["float32", "int8"] = "float32",
    probes: Path | None = None,
    flags: Annotated[AllFlags, _UNPREFIXED] = AllFlags(),
) -> None:
    """Export for TF Serving or CTranslate2, with the model's search or the one given here.

    An imported model can also go back to Transformers, with its head and its tokenizer.
    Of a run with LoRA, peft writes only the adapter and any head.

    Args:
        folder: Where to write. A SavedModel becomes the next numbered version in it.
        format: The engine to export for.
        quantization: The type of the weights, for CTranslate2.
        probes: A file of your own texts, one a line, in place of our three. The export is kept only
            if it gives Python's answers for them. An empty file skips the check.
    """
    options = given_options(vars(flags) | {"probes": probes})
    if format != "ctranslate2" and quantization != "float32":
        raise InputError("`quantization` needs `format=ctranslate2`.")
    if format in ("transformers", "peft") and options:
        raise InputError(f"`{next(iter(options))}` is no option of `format={format}`.")
    if probes:
        with probes.open("rb") as stream:
            options["probes"] = [a for a in decode_lines(stream, str(probes), "utf-8") if a.strip()]
    load_keras()
    import keras_transformer as kt

    task = load_model_folder(model, "be exported again")
    if format == "saved-model":
        print(kt.export_saved_model(task, folder, **options))
    elif format == "transformers":
        print(kt.export_transformers(task, folder))
    elif format == "peft":
        print(task.save_adapter(folder))
    else:
        print(kt.export_ctranslate2(task, folder, quantization=quantization, **options))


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


def _taken_by(
    method: Callable[..., Any], flags: dict[str, Any], whose: str, groups: Iterable[type] = ()
) -> dict[str, Any]:
    """The flags that were given. One that a task's `method` does not take is refused."""
    parameters, given = inspect.signature(method).parameters, given_options(flags)
    known = set(parameters)
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        known.update(*map(names_of, groups))
    if foreign := [name for name in given if name not in known]:
        raise InputError(f"`{foreign[0]}` is no option {whose}.")
    return given
