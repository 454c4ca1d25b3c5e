"""Reading text a line at a time, in the same way for every command."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from keras_transformer_runtime.errors import InputError

# Undecodable bytes arrive as surrogates, and NUL is how UTF-16 looks in other encodings.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def check_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a plain or, by its name, gzipped file."""
    check_file(path)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        try:
            yield from decode_lines(stream, str(path), encoding)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is cut short or is no gzip file: {error}.") from None


def decode_lines(stream: IO[bytes] | Any, name: str, encoding: str = "utf-8") -> Iterator[str]:
    """Splits at line feeds only, so that no other separator can shift a corpus's pairs."""
    number = 0
    try:
        with io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n") as text:
            for number, line in enumerate(text, 1):
                if found := _NOT_TEXT.search(line):
                    raise _undecodable(name, number, encoding, found[0] == "\0")
                if number == 1 and not line.endswith("\n") and "\r" in line.strip():
                    raise InputError(
                        f"{name} ends its lines with CR alone. Save it with LF or CRLF."
                    )
                yield line.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
    except UnicodeError:
        raise _undecodable(name, number + 1, encoding) from None
    except LookupError:
        raise InputError(f"`encoding={encoding}` is not a known text encoding.") from None


def _undecodable(name: str, number: int, encoding: str, is_nul: bool = False) -> InputError:
    problem = "there is a NUL byte, so this may not be" if is_nul else "this is not"
    return InputError(
        f"{name}, line {number}: {problem} {encoding} text. "
        "Name the encoding with `encoding`, such as cp1252 or utf-16."
    )
