"""What a folder holds: its JSON file, which engine it is for, and which files are ours to replace.

The JSON file names the task, and marks the folder as complete. No Keras is loaded here.
"""

import hashlib
import json
import numbers
import sys
from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.files import replacing_file
from keras_transformer.formats import (
    FIRST_TASK,
    TASK_FILE,
    TRANSLATOR_FILE,
    settings_file,
    settings_to_store,
    upgraded_settings,
)
from keras_transformer.tokenizers import tokenizer as sentencepiece
from keras_transformer.tokenizers.stored import KINDS
from keras_transformer.tokenizers.vocabulary import Vocabulary

FORMAT_VERSION = 2
SETTINGS_FILES = (TRANSLATOR_FILE, TASK_FILE)
MODEL_FILE, RECORD_FILE = "model.keras", "training.json"
# Beside its format version, each of our files has had this key from the start.
_FIRST_KEYS = {TRANSLATOR_FILE: "num_beams", TASK_FILE: "checksums", RECORD_FILE: "validations"}
_LARGEST_JSON = 2**26  # In bytes
GRAPH_FILE, EXTRAS = "saved_model.pb", "assets.extra"  # A SavedModel has its JSON file in there.
NOT_THE_RUNS = "saved_over_a_run"  # A key of the settings, so that resuming spares that model
UNTRAINED = "has_untrained_head"  # Another, so that no command prints random labels
ONLY_A_START = "is_for_training"  # Another, of a task that has no command
CHECKPOINT_CONFIG_FILE = "checkpoint_config.json"
HAS_CONFIG = "has_checkpoint_config"  # A key of the settings
_NAMES = {MODEL_FILE, CHECKPOINT_CONFIG_FILE, *SETTINGS_FILES}.union(*KINDS)
# Whoever reads one of these would go on getting the old model from the folder.
_OTHER_MODELS = {
    "model.bin": "a CTranslate2 export",
    GRAPH_FILE: "a SavedModel",
    "model.safetensors": "a checkpoint of Transformers",
    "model.safetensors.index.json": "a checkpoint of Transformers",
    "pytorch_model.bin": "a checkpoint of Transformers",
    "pytorch_model.bin.index.json": "a checkpoint of Transformers",
}


def is_ctranslate2(folder: Path) -> bool:
    """An export never has a Keras model, so a model.bin beside one is not that folder's model."""
    return (folder / "model.bin").is_file() and not (folder / MODEL_FILE).exists()


def saved_model_in(folder: Path) -> Path | None:
    """The folder if it is one version, or else its newest version, which TF Serving would take."""
    if (folder / GRAPH_FILE).is_file():
        return folder
    if settings_path(folder):
        return None
    versions = [each.parent for each in folder.glob(f"*/{GRAPH_FILE}")]
    numbered = {int(each.name): each for each in versions if each.name.isdecimal()}
    return numbered[max(numbered)] if numbered else None


def file_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def settings_path(folder: Path) -> Path | None:
    return next((folder / name for name in SETTINGS_FILES if (folder / name).is_file()), None)


def write_settings(folder: Path, task: str, settings: dict[str, Any]) -> None:
    write_versioned_json(
        folder / settings_file(task), FORMAT_VERSION, settings_to_store(task, settings)
    )


def read_settings(folder: Path, wanted_task: str | None = None) -> dict[str, Any]:
    """The file's content, in which "task" and the tokenizer's "checksums" are sure to be."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a model folder: there is no such folder.")
    if not (path := settings_path(folder)):
        missing = settings_file(wanted_task or FIRST_TASK)
        raise InputError(f"{folder} is not a model folder: it has no {missing}.")
    settings = upgraded_settings(read_versioned_json(path, FORMAT_VERSION, ()))
    task = settings["task"]
    if not (
        isinstance(task, str) and task.isidentifier() and isinstance(settings["checksums"], dict)
    ):
        raise InputError(f"{path} is damaged: its task or its checksums cannot be read.")
    if settings.get(ONLY_A_START) and wanted_task not in (None, task):
        raise InputError(
            f"The model in {folder} cannot {wanted_task}: it is an encoder to train further. Give "
            "it to keras-transformer train as --init-from, with --task classify, tag or embed."
        )
    check_task(folder, task, wanted_task)
    return settings


def check_task(folder: Path, task: str, wanted_task: str | None) -> None:
    if wanted_task not in (None, task):
        raise InputError(
            f"The model in {folder} cannot {wanted_task}. Use keras-transformer {task:.40}, or "
            "open it with keras_transformer.load."
        )


def read_if_ours(path: Path) -> dict[str, Any]:
    """A folder's settings or record, or nothing if the file only has such a name."""
    if not path.is_file():
        return {}
    try:
        return read_versioned_json(path, sys.maxsize, (_FIRST_KEYS[path.name],))
    except InputError:
        return {}


def write_versioned_json(path: Path, version: int, content: dict[str, Any]) -> None:
    text = json.dumps(content | {"format_version": version}, indent=2, default=_plain_number)
    with replacing_file(path) as draft:
        draft.write_text(text + "\n")


def _plain_number(value: object) -> int | float:
    """Options may be NumPy's numbers, which JSON does not know."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{value!r:.80} cannot be stored as JSON.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def read_versioned_json(path: Path, newest: int, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            content = json.loads(stream.read(_LARGEST_JSON))
        if content["format_version"] <= newest:
            return content | {name: content[name] for name in required}
    except KeyError as error:
        raise InputError(f"{path} is damaged: it has no {error}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error!s:.200}.") from None
    raise InputError(
        f"{path} has format version {content['format_version']!s:.20}, and this release reads up "
        f"to {newest}. Upgrade keras3-transformer."
    )


def own_files(folder: Path) -> set[str]:
    """The names of those that the folder's settings or its training record vouch for."""
    names = set(read_if_ours(folder / RECORD_FILE).get("model_files", ()))
    for name in SETTINGS_FILES:
        if settings := read_if_ours(folder / name):
            # The first format has no checksums, and only one kind of tokenizer.
            tokenizer = settings.get("checksums") or [sentencepiece.MODEL_FILE]
            names |= {name, MODEL_FILE, *tokenizer}
            # Settings that do not say whether the model has a config are an earlier release's.
            if settings.get(HAS_CONFIG, True):
                names.add(CHECKPOINT_CONFIG_FILE)
    return {name for name in names & _NAMES if (folder / name).is_file()}


def check_replaceable(folder: Path, tokenizer: Vocabulary) -> None:
    """Refuses a folder in which a new model would cost a file, or leave an old model in use."""
    for name, kind in _OTHER_MODELS.items():
        if (folder / name).exists():
            raise InputError(
                f"{folder} holds {kind}, whose {name} would stay beside the new model and answer "
                "in its place. Move that model away, or choose another folder."
            )
    for name in sorted(_NAMES - own_files(folder)):
        path = folder / name
        if path.exists() and not _holds(path, tokenizer.files.get(name)):
            raise InputError(
                f"{path} would be lost: a model folder uses that name, and this file is no part "
                "of a model that was stored here. Move it away, or choose another folder."
            )


def _holds(path: Path, content: bytes | None) -> bool:
    if content is None or not path.is_file():
        return False
    return path.stat().st_size == len(content) and path.read_bytes() == content
