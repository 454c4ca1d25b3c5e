"""Writing files so that a crash leaves the old content or the new, never half of one."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from keras_transformer_runtime.errors import InputError

PathLike = str | os.PathLike[str]

DRAFT_PREFIX = ".draft-"


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if all goes well."""
    draft = _draft_of(path)
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """The same for a folder, where `path` must be absent or empty."""
    exists = path.is_dir()  # Then it stays, since it may be a link or a mount point.
    with draft_folder(path if exists else path.resolve().parent) as draft:
        yield draft
        flush_folder(draft)
        if not exists:
            draft.replace(path.resolve())
            return
        for child in sorted(draft.iterdir()):
            child.replace(path / child.name)


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new folder that no other process has. Unless it is moved away, it is removed."""
    draft = parent / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def flush_folder(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            _flush(file)


def local_path(path: PathLike) -> Path:
    """For output. A URL would silently become a folder called `gs:` or the like."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise InputError(f"{path} is a URL. Write to a local or mounted folder, and copy that.")
    return Path(path)


def has_content(folder: Path) -> bool:
    """Whether writing into `folder` could harm something of the user's."""
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _draft_of(path: Path) -> Path:
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(DRAFT_PREFIX + path.name)


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
