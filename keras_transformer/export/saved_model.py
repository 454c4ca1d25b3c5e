"""A versioned SavedModel for TF Serving."""

from pathlib import Path
from typing import Any

from keras_transformer.backend import BACKEND
from keras_transformer.translation.translator import Translator
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import PathLike, replacing_folder
from keras_transformer_runtime.options import group_of, takes
from keras_transformer_runtime.search_options import SearchOptions


@takes(SearchOptions, as_overrides=True)
def export_saved_model(translator: Translator, folder: PathLike, **options: Any) -> Path:
    """Writes `folder/<next version number>/`, and returns that path.

    The `serving_default` signature takes `text`, a vector of strings, and returns `translation`,
    `score` and `error` for each. Tokenizer and search are in the graph, with the translator's
    search options or those given here, in float32 and without XLA.
    """
    if BACKEND != "tensorflow":
        raise InputError(f"A SavedModel needs KERAS_BACKEND=tensorflow, but it is {BACKEND}.")
    try:
        from keras_transformer.export.serving_graph import write_saved_model
    except ModuleNotFoundError as error:
        raise InputError(f"A SavedModel needs tensorflow-text: {error}.") from None

    folder, search = Path(folder), group_of(SearchOptions, translator).overridden(**options)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder.")
    versions = [int(child.name) for child in folder.glob("*") if child.name.isdecimal()]
    destination = folder / str(max(versions, default=0) + 1)
    # A running server watches the folder, and must never see half a version.
    with replacing_folder(destination) as draft:
        write_saved_model(translator, search, draft)
    return destination
