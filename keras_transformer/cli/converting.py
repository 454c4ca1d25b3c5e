"""The commands that bring a model in and take it out. Their docstrings are the help."""

from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from keras_transformer.cli.flags import UNPREFIXED, Model, Switch, flags_of, taken_by
from keras_transformer.cli.loading import load_keras
from keras_transformer.data.lines import decode_lines
from keras_transformer.errors import InputError
from keras_transformer.files import has_content, local_path
from keras_transformer.options.generation import GenerationOptions
from keras_transformer.options.groups import given_options
from keras_transformer.options.search import SearchOptions
from keras_transformer.tasks.task import TASKS, load_model_folder, task_class
from keras_transformer.tasks.translate.text.options import TextOptions
from keras_transformer.waiting import waiting

Folder = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
TaskName: Any = Literal[tuple(TASKS)]
AllFlags: Any = flags_of(SearchOptions, TextOptions, GenerationOptions)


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
            masked keeps the head of an encoder's pre-training.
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
    options = taken_by(kind.from_pretrained, options, f"of `task={kind.name}`", kind.option_groups)
    with waiting("Reading the checkpoint"):
        imported = kind.from_pretrained(name, revision=revision, **options)
    with waiting("Saving the model"):
        imported.save(folder)
    print(f"Imported {name} into {folder}. Its licence: {imported.origin['license']}")
    if notice := licence_notice(imported.origin["license"]):
        print(notice)
    print(imported.describe())


def export(
    model: Model,
    folder: Folder,
    format: Literal["saved-model", "ctranslate2", "transformers", "peft"] = "saved-model",
    quantization: Literal["float32", "int8"] = "float32",
    probes: Path | None = None,
    chat: Switch = None,
    flags: Annotated[AllFlags, UNPREFIXED] = AllFlags(),  # noqa: B008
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
        chat: With --no-chat, a generator's SavedModel gets no signatures for whole conversations.
    """
    options = given_options(vars(flags) | {"probes": probes, "chat": chat})
    if format != "ctranslate2" and quantization != "float32":
        raise InputError("`quantization` needs `format=ctranslate2`.")
    if format in ("transformers", "peft") and options:
        raise InputError(f"`{next(iter(options))}` is no option of `format={format}`.")
    if probes:
        with probes.open("rb") as stream:
            options["probes"] = [a for a in decode_lines(stream, str(probes), "utf-8") if a.strip()]
    load_keras()
    import keras_transformer as kt

    with waiting(f"Loading the model in {model}"):
        task = load_model_folder(model, "be exported again")
    with waiting("Exporting"):
        if format == "saved-model":
            written = kt.export_saved_model(task, folder, **options)
        elif format == "transformers":
            written = kt.export_transformers(task, folder)
        elif format == "peft":
            written = task.save_adapter(folder)
        else:
            written = kt.export_ctranslate2(task, folder, quantization=quantization, **options)
    print(written)
