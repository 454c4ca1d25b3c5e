"""Writing files so that a crash leaves the old content or the new, never half of one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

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
    draft = _draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                _flush(file)
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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
