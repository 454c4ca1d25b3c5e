"""Text pairs from two columns of a TSV, CSV or JSON Lines file."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_transformer_runtime.errors import InputError

Pair = tuple[str, str]
Lines = Callable[[], Iterator[str]]
Rows = Iterator[tuple[int, list[str]]]  # Each row with its line number

_QUOTED = r'"(?:[^"]|"")*"'
_SPREADSHEET_ROW = re.compile(rf'(?:{_QUOTED}|[^"\t]*)(?:\t(?:{_QUOTED}|[^"\t]*))*')
_COLUMN_NAME = re.compile(
    r"[a-z]{2}([-_][a-zA-Z]{2,4})?|EN|DE|FR|eng|deu|fra"
    r"|(?i:source|target|src|tgt|trg|text|translation|english|german|deutsch|french|spanish)"
)
_ROWS_TO_INSPECT = 1000


def json_pairs(lines: Lines, name: str, columns: Pair) -> Iterator[Pair]:
    """Columns are keys, dotted paths such as `translation.en`, or positions from 1."""
    for number, line in enumerate(lines(), 1):
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        try:
            fields = dict(_leaves(json.loads(line, strict=False)))
        except json.JSONDecodeError as error:
            raise InputError(f"{where}: {error.msg}. Each line must hold one JSON value.") from None
        source, target = (_json_text(fields, column, where) for column in columns)
        yield source, target


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value, 1):
        yield from _leaves(child, f"{path}.{key}" if path else str(key))


def _json_text(fields: dict[str, Any], column: str, where: str) -> str:
    paths = [column] if column in fields else [p for p in fields if p.endswith(f".{column}")]
    if not paths and column.isdecimal():
        paths = list(fields)[int(column) - 1 : int(column)]
    if len(paths) != 1:
        raise InputError(f"{where}: `columns={column}` does not pick one of {list(fields)[:20]}.")
    text = fields[paths[0]]
    if not isinstance(text, str | None) or re.search("[\ud800-\udfff]", text or ""):
        raise InputError(f"{where}: `{paths[0]}` is {text!a:.60}, not text. Check `columns`.")
    return text or ""


def tsv_rows(lines: Lines, name: str, quoted: bool | None) -> Rows:
    """Corpora mean their quotes literally, while spreadsheets use them to wrap cells."""
    if _has_spreadsheet_quotes(lines()) if quoted is None else quoted:
        return _quoted_rows(lines(), name, "\t")
    return ((number, line.split("\t")) for number, line in enumerate(lines(), 1))


def _has_spreadsheet_quotes(lines: Iterator[str]) -> bool:
    """Whether every quote is where a spreadsheet puts one, and some cell had a need for it."""
    needed = False
    for row in lines:
        if '"' not in row:
            continue
        if row.count('"') % 2:  # A cell may hold a few line breaks.
            for line in itertools.islice(lines, 20):
                row += "\n" + line
                if line.count('"') % 2:
                    break
        if not _SPREADSHEET_ROW.fullmatch(row):
            return False
        cells = re.findall(_QUOTED, row)
        needed = needed or any(re.search('["\t\n,;]', cell[1:-1]) for cell in cells)
    return needed


def csv_rows(lines: Lines, name: str, delimiter: str | None) -> Rows:
    """Spreadsheets separate cells with commas or, where those mark decimals, with semicolons."""
    declared = re.fullmatch(r"sep=(.)", next(lines(), ""))
    if declared:
        return _quoted_rows(
            itertools.chain([""], itertools.islice(lines(), 1, None)), name, declared[1]
        )
    if delimiter is None:
        fitting = [each for each in ",;\t" if _has_even_columns(lines, each)]
        if len(fitting) > 1:
            raise InputError(f"{name} splits evenly at each of {fitting}. Choose with `delimiter`.")
        first = next((line for line in lines() if line.strip()), "")
        delimiter = fitting[0] if fitting else max(",;\t", key=first.count)
    return _quoted_rows(lines(), name, delimiter)


def _has_even_columns(lines: Lines, delimiter: str) -> bool:
    rows = itertools.islice(_filled(_quoted_rows(lines(), "", delimiter)), _ROWS_TO_INSPECT)
    try:
        widths = {len(row) for _, row in rows}
    except InputError:
        return False
    return len(widths) == 1 and widths != {1}


def _quoted_rows(lines: Iterable[str], name: str, delimiter: str) -> Rows:
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = 1
    try:
        for row in reader:
            yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: a quote is out of place ({error}).") from None


def _filled(rows: Rows) -> Rows:
    return ((number, row) for number, row in rows if any(cell.strip() for cell in row))


def table_pairs(rows: Rows, name: str, columns: Pair, header: bool | None) -> Iterator[Pair]:
    """Columns are names in a first row, or positions from 1."""
    rows = _filled(rows)
    first_number, first = next(rows, (0, []))
    if not first:
        return
    indices = [_column_index(column, first, name) for column in columns]
    if not all(column.isdecimal() for column in columns):
        header = True
    elif header is None and all(_COLUMN_NAME.fullmatch(first[i].strip()) for i in indices):
        raise InputError(
            f"{name} starts with {first}, which may be column names. "
            "Name them with `columns`, or pass `header=True` or `header=False`."
        )
    for number, row in rows if header else itertools.chain([(first_number, first)], rows):
        if len(row) != len(first):
            raise InputError(
                f"{name}, line {number}: {len(row)} columns, where line {first_number} has "
                f"{len(first)}. A separator inside a cell needs quotes round the cell."
            )
        yield row[indices[0]], row[indices[1]]


def _column_index(column: str, first_row: list[str], name: str) -> int:
    if column.isdecimal():
        matches = [int(column) - 1] if 1 <= int(column) <= len(first_row) else []
    else:
        names = (cell.strip().casefold() for cell in first_row)
        matches = [index for index, each in enumerate(names) if each == column.casefold()]
    if len(matches) != 1:
        raise InputError(
            f"{name}: `columns={column}` does not pick one of the first row's cells, "
            f"{first_row!r:.200}. Numbers count from 1."
        )
    return matches[0]
