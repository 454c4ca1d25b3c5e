"""A training folder: who may write to it, and what a resumed run must have in common with it."""

import contextlib
import filecmp
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import filelock

from keras_transformer.errors import InputError
from keras_transformer.files import DRAFT_PREFIX, remove_abandoned_drafts, replacing_folder
from keras_transformer.formats import CACHE_VERSION, RECORD_VERSION, upgraded_record
from keras_transformer.tasks.folder import (
    RECORD_FILE,
    own_files,
    read_if_ours,
    read_versioned_json,
    settings_path,
    write_versioned_json,
)
from keras_transformer.training.checkpoints import CheckpointStore
from keras_transformer.training.strategy import is_chief

_LOCK_FILE = ".training.lock"


class TrainingFolder:
    """`record` holds the run's `identity` and the `validations` so far, and is saved as JSON."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.logs = path / "logs"
        self.cache = path / "cache"
        self.record: dict[str, Any] = {
            "identity": {},
            "validations": {},
            "fine_tuning_recipe": True,
            "cache_version": CACHE_VERSION,
            "has_keras_lora": False,
        }

    @contextlib.contextmanager
    def opened(self) -> Iterator[Self]:
        """For a run, with its record. The chief claims the folder, and other workers only read."""
        with self.claimed() if is_chief() else tempfile.TemporaryDirectory() as scratch:
            if scratch:
                self.cache = Path(scratch)
            self._load_record()
            yield self

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder, which must be new, empty or a training folder."""
        record = self.path / RECORD_FILE
        if self.path.exists() and not read_if_ours(record) and self._holds_files():
            reason = f": its {RECORD_FILE} is no run's record, or is damaged" * record.exists()
            raise InputError(
                f"{self.path} exists and is not a training folder{reason}. "
                "Choose another `output`; to fine-tune a model, name it with `init_from`."
            )
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK_FILE, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another run is already training in {self.path}.") from None
        try:
            remove_abandoned_drafts(self.path)
            if not record.exists():
                self.save_record()
            yield
        except InputError:
            if is_new and not self.has_progress():
                shutil.rmtree(self.path, ignore_errors=True)  # A refused run leaves nothing behind.
            raise
        finally:
            lock.release()

    @contextlib.contextmanager
    def reading_text(self) -> Iterator[None]:
        """Adds to a refusal that it may come from this release, and not from the user."""
        try:
            yield
        except InputError as error:
            if self.record["cache_version"] == CACHE_VERSION:
                raise
            raise InputError(
                f"{error} If the options and the files are as they were: an earlier release began "
                "this run, and it read other examples from some files than this one does."
            ) from None

    def has_progress(self) -> bool:
        return bool(CheckpointStore(self.checkpoints).steps())

    def save_record(self) -> None:
        write_versioned_json(self.path / RECORD_FILE, RECORD_VERSION, self.record)

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Records facts about a new run, and refuses to resume an old one that differs in them."""
        stored = self.record["identity"]
        changed = [
            f"{name} was {stored[name]} and is now {value}"
            for name, value in facts.items()
            if stored.get(name, value) != value
        ]
        if changed:
            raise InputError(
                f"Cannot resume {self.path}: {'; '.join(changed)}. "
                "Choose another `output`, with `init_from` to start from this model."
            )
        stored.update(facts)

    def keep_model(self) -> Path:
        """Copies the folder's model to where no run replaces it, unless it is there already."""
        names, kept = sorted(own_files(self.path)), self.path / "earlier_models"
        for number in itertools.count(1):
            copy = kept / str(number)
            if not copy.exists():
                with replacing_folder(copy) as draft:
                    for name in names:
                        shutil.copyfile(self.path / name, draft / name)
            if filecmp.cmpfiles(self.path, copy, names, shallow=False)[0] == names:
                return copy
        raise AssertionError

    def prune_cache(self, kept: list[Path | None]) -> None:
        remove_abandoned_drafts(self.cache)
        for stale in set(self.cache.glob("tokens-*")) - set(kept):
            shutil.rmtree(stale, ignore_errors=True)

    def _load_record(self) -> None:
        """Takes up the stored record, unless the run ended before its first checkpoint."""
        if self.has_progress():
            path, keys = self.path / RECORD_FILE, ("identity", "validations")
            self.record = upgraded_record(read_versioned_json(path, RECORD_VERSION, keys))
        elif settings_path(self.path) and not self._holds_only_its_start():
            raise InputError(
                f"{self.path} holds a model but no checkpoint to resume from. "
                "Choose another `output`, and name this one with `init_from`."
            )

    def _holds_only_its_start(self) -> bool:
        """Whether the model is still the one that fine-tuning began from."""
        record = read_versioned_json(self.path / RECORD_FILE, RECORD_VERSION, ("validations",))
        return list(record["validations"]) == ["step 0"]

    def _holds_files(self) -> bool:
        return not self.path.is_dir() or any(
            not file.name.startswith((DRAFT_PREFIX, _LOCK_FILE)) for file in self.path.iterdir()
        )
