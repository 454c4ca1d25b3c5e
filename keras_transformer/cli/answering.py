"""Texts in, answers out, for every task's command: from standard input or a table, in chunks."""

import contextlib
import dataclasses
import json
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

from keras_transformer.data.lines import decode_lines, is_text
from keras_transformer.errors import InputError, TooLongError, TruncationWarning
from keras_transformer.options.groups import given_options
from keras_transformer.tasks.texts import LineWarning, lines_counted_from
from keras_transformer.waiting import waiting

Answer = dict[str, Any]
Answerer = Callable[..., list[Answer]]  # Of a list of texts, and perhaps one of their pairs
Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 2**21
_WAITING_ROWS = 32  # Read ahead. They are few, since each may be very long.
_PAUSE_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Files:
    """Where the texts come from, and where the answers go."""

    table: Path | None = None
    """Read this CSV, TSV, Excel, JSON or Parquet file, and keep its columns beside the answers."""
    columns: tuple[str, ...] | None = None
    """The table's column of texts, by name or by number from 1. Two make a classifier's pairs."""
    output: Path | None = None
    """Write a .csv, .tsv, .jsonl or .parquet file, or vectors as .npy, and print no JSON."""
    format: Literal["tsv", "csv", "xlsx", "jsonl", "parquet"] | None = None
    """The table's format, if its name does not tell."""
    header: bool | None = None
    """Whether its first row holds names, when columns are chosen by number."""
    delimiter: str | None = None
    """Its separator, if it is no tab, or both comma and semicolon would fit."""
    quoted: bool | None = None
    """Whether a TSV's quotes wrap cells, as a spreadsheet's do, or are text."""
    sheet: str | None = None
    """The sheet of a workbook that has several."""
    encoding: str = "utf-8"
    """The encoding of the input. The output is UTF-8."""

    def __post_init__(self) -> None:
        for name in given_options(vars(self)).keys() - {"output", "encoding"}:
            if not self.table:
                raise InputError(f"`{name}` needs a `table`.")

    @property
    def is_typed(self) -> bool:
        return not self.table and bool(sys.stdin and sys.stdin.isatty())

    @property
    def is_tabular(self) -> bool:
        return bool(self.table or self.output)


class _Row(NamedTuple):
    where: str
    fields: dict[str, Any]  # They are written before its answer.
    texts: Sequence[str]
    error: str = ""


def answer_rows(
    files: Files,
    answerer: Callable[[], Answerer],
    pairs: bool | None = False,
    *,
    gives_vectors: bool = False,
) -> None:
    """Writes an answer for each row. One that cannot be read or answered gets an `error`.

    Args:
        files: They are checked before `answerer` is called, since that loads a model.
        answerer: Makes the function that answers a chunk.
        pairs: Whether a row has two texts. With None its columns tell, and a tab is refused.
        gives_vectors: Whether the answers can go into a .npy file.
    """
    if files.output and files.output.suffix.lower() == ".npy" and not gives_vectors:
        raise InputError("A .npy `output` holds vectors, which only embed gives.")
    names, rows = _table_rows(files, pairs) if files.table else _line_rows(files, pairs)
    warned: list[object] = []

    def warn_once(kind: object, message: Warning | str) -> None:
        if kind not in warned:
            warned.append(kind)
            warnings.warn(message, stacklevel=1)

    def answer_chunk(chunk: list[_Row]) -> list[Answer]:
        sound = [row for row in chunk if not row.error]
        sides = zip(*(row.texts for row in sound), strict=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TruncationWarning)
            found = answer(*lists) if (lists := list(map(list, sides))) else []
        for warning in (each.message for each in caught):
            if isinstance(warning, TruncationWarning):
                for number in warning.rows if files.is_tabular else ():
                    found[number]["truncated"] = True
                warn_once(TruncationWarning, warning)
            elif isinstance(warning, LineWarning):  # It counts neither a header nor a bad row.
                warnings.warn(f"{sound[warning.line - 1].where}: {warning.message}", stacklevel=1)
            else:
                warnings.warn(warning, stacklevel=1)
        remaining = iter(found)
        answers = [{"error": row.error} if row.error else next(remaining) for row in chunk]
        for row, each in zip(chunk, answers, strict=True):
            if "error" in each:
                message = f"{row.where}: {each['error']} Each such row gets an error."
                warn_once("error", message)
        return [_joined(row.fields, each, names) for row, each in zip(chunk, answers, strict=True)]

    with _writing(files, names) as write:
        answer = answerer()
        with progress_bar(files) as bar:
            for results in stream(answer_chunk, rows, _size_of):
                write(results)
                bar.update(len(results))


def standard_input(encoding: str, *, keeps_bad_lines: bool = False) -> Iterator[str]:
    if sys.stdin is None:
        raise InputError("Standard input is closed.")
    # Our own file object, since Python aborts at exit while a thread is reading `sys.stdin`.
    source: IO[bytes] = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    return decode_lines(source, "Standard input", encoding, keeps_bad_lines=keeps_bad_lines)


def progress_bar(files: Files) -> Any:
    """It keeps off a screen that shows the texts or the answers, and is rare in a log."""
    from tqdm import tqdm

    if sys.stderr.isatty():
        is_in_the_way = files.is_typed or (sys.stdout.isatty() and not files.output)
        return tqdm(unit=" rows", disable=is_in_the_way, leave=False)
    return tqdm(unit=" rows", disable=not files.output, delay=30, mininterval=30)


def stream(
    work: Callable[[list[Item]], list[Result]],
    items: Iterator[Item],
    size_of: Callable[[Any], int] = len,
) -> Iterator[list[Result]]:
    """Applies `work` to chunks. A chunk ends when it is full, or when the input pauses."""
    done = 0

    def counted(chunk: list[Item]) -> list[Result]:
        first = contextlib.nullcontext() if done else waiting("Working on the first texts")
        with first, lines_counted_from(done):
            return work(chunk)

    for chunk in _chunks(items, size_of):
        try:
            yield counted(chunk)
        except TooLongError as error:
            yield counted(chunk[: error.line - 1])
            raise TooLongError(done + error.line, *error.args[1:]) from None
        done += len(chunk)


def _chunks(items: Iterator[Item], size_of: Callable[[Any], int]) -> Iterator[list[Item]]:
    arrivals: queue.Queue[Any] = queue.Queue(_WAITING_ROWS)

    def read() -> None:
        try:
            for item in items:
                arrivals.put(item)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threading.Thread(target=read, daemon=True).start()
    chunk, size = list[Item](), 0
    while True:
        try:
            item = arrivals.get(timeout=_PAUSE_SECONDS if chunk else None)
        except queue.Empty:
            size = _CHUNK_CHARACTERS
        else:
            if item is None or isinstance(item, Exception):
                break
            chunk.append(item)
            size += size_of(item)
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
    if item is not None:  # The rows before a bad one are not lost.
        raise item


def _size_of(row: _Row) -> int:
    return sum(len(text) for text in (*row.texts, *row.fields.values()) if isinstance(text, str))


def _line_rows(files: Files, pairs: bool | None) -> tuple[list[str], Iterator[_Row]]:
    names = ["text", "text_pair"][: 2 if pairs else 1] if files.output else []
    lines = standard_input(files.encoding, keeps_bad_lines=True)

    def rows() -> Iterator[_Row]:
        has_begun = False
        for number, line in enumerate(lines, 1):
            where, sides = f"Line {number}", line.split("\t") if pairs else [line]
            if pairs is None and not has_begun and "\t" in line.strip():
                raise InputError(
                    f"{where} has a tab, so it may be a pair of texts or one. Say which with "
                    "`pairs=True` or `pairs=False`."
                )
            has_begun = has_begun or bool(line.strip())
            if not is_text(line):
                yield _Row(where, {}, (), f"The text is not valid {files.encoding.upper()}.")
            elif pairs and len(sides) != 2:
                fields = dict.fromkeys(names[:1], line)
                yield _Row(where, fields, (), "A pair is two texts with one tab between.")
            else:
                yield _Row(where, dict(zip(names, sides, strict=False)), sides)

    return names, rows()


def _table_rows(files: Files, pairs: bool | None) -> tuple[list[str], Iterator[_Row]]:
    from keras_transformer.data.examples import TEXT_NAMES, TEXT_PAIRS
    from keras_transformer.data.table_file import TableFile, format_of

    counts = {True: [2], False: [1], None: [1, 2]}[pairs]
    if files.columns and len(files.columns) not in counts:
        wanted = {True: "two", False: "one", None: "one, or two for pairs"}[pairs]
        raise InputError(f"`columns` must be {wanted}, but there are {len(files.columns)}.")
    assert files.table
    layout = {name: getattr(files, name) for name in ("header", "delimiter", "quoted", "sheet")}
    format = format_of(files.table, files.format)
    file = TableFile(files.table, format, encoding=files.encoding, **layout)
    shapes = [a for a in (*zip(TEXT_NAMES), *TEXT_PAIRS) if len(a) in counts]
    table = file.open(files.columns, shapes, count=counts[0])

    def rows() -> Iterator[_Row]:
        for record in table:
            try:
                yield _Row(record.where, record.fields, table.texts(record))
            except InputError as error:
                yield _Row(record.where, record.fields, (), str(error))

    return table.names, rows()


def _joined(fields: dict[str, Any], answer: Answer, names: Sequence[str]) -> Answer:
    """An answer never takes the place of a column that the user has."""
    if not (fields or names):
        return answer
    from keras_transformer.data.tables import unused_name

    taken = [*names, *fields]
    return fields | {unused_name(name, taken): value for name, value in answer.items()}


def _writing(files: Files, names: Sequence[str]) -> contextlib.AbstractContextManager[Any]:
    if files.output:
        from keras_transformer.data.table_writer import writing_table

        return writing_table(files.output, names)

    def print_rows(rows: list[Answer]) -> None:
        for row in rows:
            print(json.dumps(row, ensure_ascii=False, default=_plain))
        sys.stdout.flush()

    return contextlib.nullcontext(print_rows)


def _plain(value: Any) -> Any:
    """A vector as a list, and a date or the like as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
