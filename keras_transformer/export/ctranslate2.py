"""A model for the CTranslate2 engine."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_transformer.errors import InputError, check_choice, writing_to
from keras_transformer.export.probes import check_export, probe_texts
from keras_transformer.files import (
    PathLike,
    draft_folder,
    has_content,
    local_path,
    replacing_folder,
)
from keras_transformer.options.groups import given_options
from keras_transformer.tasks.ctranslate2_spec import Conversion
from keras_transformer.tasks.folder import file_checksum, write_settings
from keras_transformer.tasks.task import (
    Task,
    as_exported,
    check_has_model,
    part_of,
    stored_settings,
)
from keras_transformer.tokenizers.stored import write_tokenizer


def export_ctranslate2(
    translator: Task[Any],
    folder: PathLike,
    *,
    quantization: str = "float32",
    probes: Iterable[str] | None = None,
    **options: Any,
) -> Path:
    """Writes a task as a CTranslate2 model into a new or empty folder, and returns that.

    `keras_transformer.load` runs it without Keras. For the engine alone, the folder also has the
    tokenizer and, of a translator, `translate_options.json`: the arguments of `translate_batch`
    that come closest to our search.

    Args:
        translator: A `Translator` or another task.
        folder: Where the files go.
        quantization: The type of the weights, "float32" or "int8".
        probes: Texts on which the export must give Python's answers, or it is not kept. By default
            three of ours; an empty list skips the check. Rounding to int8 changes answers, so such
            an export is checked before it is rounded.
        **options: A translator's or a generator's options, in place of its own.
    """
    if not isinstance(translator, Task):
        advice = " Wrap a Transformer as keras_transformer.Translator(model, tokenizer)."
        raise InputError(
            f"This export needs a task, such as a Translator, not a {type(translator).__name__}."
            + advice * isinstance(translator, keras.Model)
        )
    check_has_model(translator, "be exported again")
    convert = getattr(part_of(translator, "exporting"), "to_ctranslate2", None)
    if not convert:
        advice = " Export a SavedModel instead." * bool(translator.parts.serving)
        raise InputError(f"The task {translator.name} has no CTranslate2 export.{advice}")
    task, texts = as_exported(translator, given_options(options)), probe_texts(translator, probes)
    check_choice("quantization", quantization, ("float32", "int8"))
    if has_content(folder := local_path(folder)):
        raise InputError(f"{folder} is not empty. Choose a new folder for the export.")
    conversion = convert(task)
    with writing_to(folder), replacing_folder(folder) as draft:
        if texts and quantization != "float32":
            with draft_folder(draft) as unrounded:
                _write(unrounded, task, conversion, "float32")
                check_export(task, unrounded, texts)
            conversion, texts = convert(task), []  # Writing has changed the first one.
        _write(draft, task, conversion, quantization)
        check_export(task, draft, texts)
    return folder


def _write(folder: Path, task: Task[Any], conversion: Conversion, quantization: str) -> None:
    conversion.spec.validate()
    conversion.spec.optimize(quantization)
    conversion.spec.save(str(folder))
    for name, content in conversion.files.items():
        (folder / name).write_bytes(content)
    checksums = {file.name: file_checksum(file) for file in sorted(folder.iterdir())}
    write_tokenizer(folder, task.tokenizer)
    for name, content in conversion.notes.items():
        (folder / name).write_bytes(content)
    settings = stored_settings(task) | conversion.settings | {"engine_checksums": checksums}
    write_settings(folder, task.name, settings)
