"""The stored form of any task: a `.keras` file, the tokenizer's files and a JSON file."""

import contextlib
import errno
import io
import json
import math
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras

from keras_transformer.backend.hardware import assign
from keras_transformer.errors import InputError, check_choice
from keras_transformer.files import draft_folder, flush_folder
from keras_transformer.models.adaptation import Adaptation
from keras_transformer.models.base import known_adaptation, note_merged
from keras_transformer.models.copies import is_plain, portable_copy
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.tasks.folder import (
    CHECKPOINT_CONFIG_FILE,
    HAS_CONFIG,
    MODEL_FILE,
    SETTINGS_FILES,
    check_replaceable,
    own_files,
    write_settings,
)
from keras_transformer.tasks.task import DType, Task, stored_settings
from keras_transformer.tokenizers.stored import checksums_of, read_tokenizer, write_tokenizer
from keras_transformer.tokenizers.vocabulary import Vocabulary

DTYPES = ("float32", "bfloat16", "float16", "mixed_bfloat16", "mixed_float16")
_HDF5_BYTES_A_WEIGHT = 2**14  # Beside its values, with a wide margin
_DAMAGE = (zipfile.BadZipFile, OSError, ValueError, KeyError, TypeError, RecursionError)
_LARGE = 2**28  # In bytes
_ADAPTATION = "lora.npz"  # In the `.keras` file, so that it is replaced together with the weights
_TABLE = "layers/reversible_embedding/vars/0"


class Contents(NamedTuple):
    task: str
    model: keras.Model
    tokenizer: Vocabulary
    settings: dict[str, Any]  # The task's own, its origin, and the tokenizer's checksums
    checkpoint_config: dict[str, Any] | None  # The config.json of an imported model


def contents_of(task: Task[Any]) -> Contents:
    settings = stored_settings(task) | {HAS_CONFIG: bool(task.checkpoint_config)}
    return Contents(task.name, task.model, task.tokenizer, settings, task.checkpoint_config)


def write_model_folder(folder: Path, contents: Contents) -> None:
    """Writes every file before it replaces any, so that a full disk leaves the old model whole."""
    check_replaceable(folder, contents.tokenizer)
    with draft_folder(folder) as draft:
        write_tokenizer(draft, contents.tokenizer)
        _write_model(draft / MODEL_FILE, contents.model, contents.tokenizer)
        if contents.checkpoint_config:
            text = json.dumps(contents.checkpoint_config, indent=2)
            (draft / CHECKPOINT_CONFIG_FILE).write_text(text + "\n")
        write_settings(draft, contents.task, contents.settings)
        flush_folder(draft)
        for name in own_files(folder):
            if not (draft / name).exists():
                (folder / name).unlink()
        # The settings go last: they mark a complete model.
        for file in sorted(draft.iterdir(), key=lambda file: file.name in SETTINGS_FILES):
            file.replace(folder / file.name)


def read_model_folder(
    folder: Path, settings: dict[str, Any], model_type: type[keras.Model], dtype: DType
) -> Contents:
    policy = _policy_name(dtype)
    if not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a model folder: it has no {MODEL_FILE}.")
    tokenizer = read_tokenizer(folder, settings["checksums"])
    config = _read_checkpoint_config(folder / CHECKPOINT_CONFIG_FILE)
    model = _read_model(folder / MODEL_FILE, model_type, tokenizer, policy)
    if policy not in (None, model.dtype_policy.name):
        model = portable_copy(model, str(policy))
    _read_adaptation(folder / MODEL_FILE, model)
    return Contents(settings["task"], model, tokenizer, settings, config)


def exact_dtype() -> str | None:
    """The `dtype` for `load` with which no weight is rounded, whatever the global policy is."""
    return _policy_name(None) and "float32"


def has_sound_model(folder: Path) -> bool:
    try:
        with zipfile.ZipFile(folder / MODEL_FILE) as archive:
            return archive.testzip() is None
    except _DAMAGE:
        return False


def _policy_name(dtype: DType) -> str | None:
    """None for the stored one. Keras's default of float32 is no wish to widen a bfloat16 model."""
    if dtype is None:
        chosen = keras.config.dtype_policy().name
        return chosen if chosen in DTYPES and chosen != "float32" else None
    name = dtype.name if isinstance(dtype, keras.DTypePolicy) else dtype
    check_choice("dtype", name, DTYPES)
    return name


def _as_stored(model: keras.Model) -> keras.Model:
    """In float32, but a language model in bfloat16 stays so: a float32 copy may not even fit."""
    is_narrow = isinstance(model, LanguageModel) and model.variable_dtype == "bfloat16"
    dtype = "bfloat16" if is_narrow else "float32"
    return model if is_plain(model, dtype) else portable_copy(model, dtype)  # Keras merges LoRA.


def _write_model(path: Path, model: keras.Model, tokenizer: Vocabulary) -> None:
    adaptation, model = known_adaptation(model), _as_stored(model)
    with draft_folder(path.parent) as parts, zipfile.ZipFile(path, "w") as archive:
        _check_room(parts, model)
        # Keras would zip in memory, which takes as much again as the weights.
        keras.saving.save_model(model, parts.absolute(), zipped=False)
        for part in sorted(parts.iterdir()):
            if part.is_file():  # An entry for the empty assets/ would make Keras unzip it all.
                archive.write(part, part.name)
        if adaptation:
            with archive.open(_ADAPTATION, "w", force_zip64=True) as stream:
                adaptation.write(stream)
        archive.comment = _tie_to(tokenizer)


def _read_adaptation(path: Path, model: keras.Model) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            if _ADAPTATION in archive.namelist():
                note_merged(model, Adaptation.read(io.BytesIO(archive.read(_ADAPTATION))))
    except _DAMAGE as error:
        raise InputError(f"The adapter in {path} is damaged: {error!s:.200}.") from None


def _check_room(folder: Path, model: keras.Model) -> None:
    """HDF5 must never meet a full disk: it prints a traceback for each array, and then crashes."""
    width = 2 if model.variable_dtype == "bfloat16" else 4
    size = sum(width * math.prod(weight.shape) + _HDF5_BYTES_A_WEIGHT for weight in model.weights)
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            os.posix_fallocate(probe.fileno(), 0, size)  # It also knows of quotas.
        except (AttributeError, OSError) as error:  # Not every system can reserve space.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            if shutil.disk_usage(folder).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None


def _read_model(
    path: Path, model_type: type[keras.Model], tokenizer: Vocabulary, policy: str | None
) -> keras.Model:
    try:
        with zipfile.ZipFile(path) as archive:
            stored = json.loads(archive.read("config.json"))["registered_name"]
            if archive.comment not in (b"", _tie_to(tokenizer)):
                raise ValueError("it was trained with another tokenizer than the folder's")
            if stored != keras.saving.get_registered_name(model_type):
                raise ValueError(f"it holds a {stored}")
            with contextlib.suppress(OSError):  # Keras needs no temporary folder.
                if _is_large(archive):
                    return _read_large_model(archive, policy)
            try:  # The path is absolute, so that Keras never takes it for a URL.
                return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
            except OSError:
                # Keras unzips a file with an entry for assets, which earlier releases wrote, and
                # the temporary folder may be full. This way is slower, and needs none.
                model = _unfilled_model(archive, None)
                model.load_weights(path.absolute())
                return model
    except _DAMAGE as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{path} is damaged or is not this folder's {model_type.__name__}: {reason}"
        ) from None


def _tie_to(tokenizer: Vocabulary) -> bytes:
    """The model's zip comment: the checksum of the tokenizer's main file."""
    return next(iter(checksums_of(tokenizer).values())).encode()


def _read_checkpoint_config(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else None
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error!s:.200}.") from None


def _is_large(archive: zipfile.ZipFile) -> bool:
    """And fit to be unzipped on disk. A compressed file is left to Keras's checks of its size."""
    size = sum(part.file_size for part in archive.filelist)
    has_room = size > _LARGE and 2 * size < shutil.disk_usage(tempfile.gettempdir()).free
    return has_room and size < Path(str(archive.filename)).stat().st_size


def _unfilled_model(archive: zipfile.ZipFile, policy: str | None) -> keras.Model:
    """With that dtype policy, unless it is quantized: then each layer has a policy of its own."""
    config = json.loads(archive.read("config.json")) | {"compile_config": None}
    sublayers = config["config"].get("sublayers", {})
    if policy and not any(state["quantized"] for state in sublayers.values()):
        config["config"]["dtype"] = policy
    return keras.saving.deserialize_keras_object(config, safe_mode=True)


def _read_large_model(archive: zipfile.ZipFile, policy: str | None) -> keras.Model:
    """Takes little more memory than the weights do.

    Keras unzips the whole file in memory, and holds three more copies of each weight as it assigns
    it. That matters for the table of token embeddings, which is by far the largest.
    """
    model = _unfilled_model(archive, policy)
    embedding: Any = getattr(model, "token_embedding", None)
    with tempfile.TemporaryDirectory() as folder:
        path = archive.extract("model.weights.h5", folder)
        with h5py.File(path) as stored:
            is_alone = embedding and len(embedding.weights) == 1  # Tied, and not quantized
            table: Any = stored.get(_TABLE) if is_alone else None
            is_direct = _is_stored_here(table, stored) and table.shape == embedding.weights[0].shape
            if is_direct:
                assign(embedding.weights[0], table)
        model.load_weights(path, objects_to_skip=[embedding] if is_direct else None)
    return model


def _is_stored_here(table: object, stored: h5py.File) -> bool:
    """As float32 in this very file. HDF5 can also point at other files, which Keras refuses."""
    return (
        isinstance(table, h5py.Dataset)
        and table.dtype == "float32"
        and table.file == stored
        and not (table.external or table.is_virtual)
    )
