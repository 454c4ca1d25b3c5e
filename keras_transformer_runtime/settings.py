"""The files of a model folder beside its weights: the tokenizer and `translator.json`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from keras_transformer_runtime.errors import InputError, check_type
from keras_transformer_runtime.files import replacing_file
from keras_transformer_runtime.options import pop_group
from keras_transformer_runtime.search_options import SearchOptions
from keras_transformer_runtime.tokenizer import Tokenizer

FORMAT_VERSION = 2
SETTINGS_FILE = "translator.json"
TOKENIZER_FILE = "tokenizer.model"
TARGET_TOKENIZER_FILE = "target_tokenizer.model"


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    check_type(Tokenizer, tokenizer=tokenizer)
    protos = {
        TOKENIZER_FILE: tokenizer.model_proto,
        TARGET_TOKENIZER_FILE: tokenizer.target_model_proto,
    }
    for name, proto in protos.items():
        if proto is None:
            (folder / name).unlink(missing_ok=True)
            continue
        with replacing_file(folder / name) as draft:
            draft.write_bytes(proto)


def read_tokenizer(folder: Path) -> Tokenizer:
    target = folder / TARGET_TOKENIZER_FILE
    return Tokenizer(folder / TOKENIZER_FILE, target_model=target if target.exists() else None)


def write_settings(folder: Path, search: SearchOptions) -> None:
    write_versioned_json(folder / SETTINGS_FILE, FORMAT_VERSION, dataclasses.asdict(search))


def read_settings(folder: Path) -> SearchOptions:
    """A setting that the folder lacks has its default, which is how earlier releases behaved."""
    path = folder / SETTINGS_FILE
    content = read_versioned_json(path, FORMAT_VERSION, ("num_beams", "length_penalty"))
    try:
        return pop_group(SearchOptions, content).overridden()
    except InputError as error:
        raise InputError(f"{path} is damaged: {str(error).replace('`', '')}") from None


def write_versioned_json(path: Path, version: int, content: dict[str, Any]) -> None:
    with replacing_file(path) as draft:
        draft.write_text(json.dumps(content | {"format_version": version}, indent=2) + "\n")


def read_versioned_json(path: Path, newest: int, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= newest:
            return content | {name: content[name] for name in required}
    except KeyError as error:
        raise InputError(f"{path} is damaged: it has no {error}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error!s:.200}.") from None
    raise InputError(
        f"{path} has format version {content['format_version']}, and this release reads up to "
        f"{newest}. Upgrade keras3-transformer."
    )
