"""The stored form of a translator: a `.keras` file, a SentencePiece model and a JSON file."""

import json
import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_transformer.data.tokenizer import Tokenizer
from keras_transformer.errors import InputError
from keras_transformer.files import replacing_file
from keras_transformer.transformer import Transformer

FORMAT_VERSION = 1
MODEL_FILE = "model.keras"
TOKENIZER_FILE = "tokenizer.model"
SETTINGS_FILE = "translator.json"
SEARCH_DEFAULTS = ("num_beams", "length_penalty")


def portable_copy(model: Transformer) -> Transformer:
    """The same weights in float32, without XLA and without an optimizer."""
    if model.token_embedding.quantization_mode:
        raise InputError("A quantized model cannot be stored. For int8, export to CTranslate2.")
    copy = type(model).from_config(model.get_config() | {"use_xla": False, "dtype": "float32"})
    copy.set_weights(model.get_weights())
    return copy


def is_portable(model: Transformer) -> bool:
    return model.dtype_policy.name == "float32" and not (
        model.use_xla or model.compiled or model.token_embedding.quantization_mode
    )


def write_model_folder(
    folder: Path, model: Transformer, tokenizer: Tokenizer, search: dict[str, Any]
) -> None:
    with replacing_file(folder / MODEL_FILE) as draft:
        (model if is_portable(model) else portable_copy(model)).save(draft)
    with replacing_file(folder / TOKENIZER_FILE) as draft:
        tokenizer.save(draft)
    with replacing_file(folder / SETTINGS_FILE) as draft:  # Last: it marks a complete model.
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION} | search, indent=2) + "\n")


def read_model_folder(folder: Path) -> tuple[Transformer, Tokenizer, dict[str, Any]]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a model folder: there is no such folder.")
    for name in (SETTINGS_FILE, MODEL_FILE, TOKENIZER_FILE):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a model folder: it has no {name}.")
    settings = read_versioned_json(folder / SETTINGS_FILE, FORMAT_VERSION, SEARCH_DEFAULTS)
    search = {name: settings[name] for name in SEARCH_DEFAULTS}
    return _read_model(folder / MODEL_FILE), Tokenizer(folder / TOKENIZER_FILE), search


def read_versioned_json(path: Path, newest: int, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= newest:
            return content | {name: content[name] for name in required}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}.") from None
    raise InputError(
        f"{path} has format version {content['format_version']}, and this release reads up to "
        f"{newest}. Upgrade keras3-transformer."
    )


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
