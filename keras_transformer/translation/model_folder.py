"""The stored form of a translator: a `.keras` file, a SentencePiece model and a JSON file."""

import json
import zipfile
from pathlib import Path

import keras

from keras_transformer.models.copies import portable
from keras_transformer.models.transformer import Transformer
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import replacing_file
from keras_transformer_runtime.search_options import SearchOptions
from keras_transformer_runtime.settings import (
    SETTINGS_FILE,
    TOKENIZER_FILE,
    read_settings,
    read_tokenizer,
    write_settings,
    write_tokenizer,
)
from keras_transformer_runtime.tokenizer import Tokenizer

MODEL_FILE = "model.keras"


def write_model_folder(
    folder: Path, model: Transformer, tokenizer: Tokenizer, search: SearchOptions
) -> None:
    write_tokenizer(folder, tokenizer)
    with replacing_file(folder / MODEL_FILE) as draft:
        portable(model).save(draft)
    write_settings(folder, search)  # Last: it marks a complete model.


def read_model_folder(folder: Path) -> tuple[Transformer, Tokenizer, SearchOptions]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a model folder: there is no such folder.")
    for name in (SETTINGS_FILE, MODEL_FILE, TOKENIZER_FILE):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a model folder: it has no {name}.")
    search = read_settings(folder)
    return _read_model(folder / MODEL_FILE), read_tokenizer(folder), search


def _read_model(path: Path) -> Transformer:
    try:
        with zipfile.ZipFile(path) as archive:
            stored = json.loads(archive.read("config.json"))["registered_name"]
        if stored != keras.saving.get_registered_name(Transformer):
            raise ValueError(f"it holds a {stored}")
        # Absolute, so that Keras never takes the name for a URL.
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    except (zipfile.BadZipFile, OSError, ValueError, KeyError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{path} is damaged or is no Transformer: {reason}") from None
