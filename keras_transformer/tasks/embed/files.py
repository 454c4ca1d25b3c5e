"""An embedder's examples, from a table whose columns have the names of sentence-transformers.

An example is (anchor, positive, any negatives), all of them texts, or (text, text, score).
"""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from keras_transformer.data import labels
from keras_transformer.data.examples import (
    CLASS_NAMES,
    LABEL_SHAPES,
    SCORE_NAMES,
    TEXT_PAIRS,
    counted_records,
)
from keras_transformer.data.headers import holds_ids, name_key
from keras_transformer.data.preprocessor import Example
from keras_transformer.data.records import Record
from keras_transformer.data.table_file import TableFile
from keras_transformer.data.tables import Column, Table
from keras_transformer.errors import InputError

_MATCHES = [
    ("anchor", "positive"),
    *(
        (query, match)
        for query in ("query", "question")
        for match in ("positive", "answer", "document", "passage", "context")
    ),
]
# Without a label, a premise and a hypothesis may as well contradict each other.
_ALIKE = [pair for pair in TEXT_PAIRS if pair not in _MATCHES and "premise" not in pair]
_SHAPES = list(
    dict.fromkeys(
        [
            *_MATCHES,
            *_ALIKE,
            *((*pair, name) for pair in _MATCHES for name in ("label", *SCORE_NAMES)),
            *(shape for shape in LABEL_SHAPES if len(shape) == 3),
        ]
    )
)
_NEGATIVE = re.compile(r"(?:hard)?neg(?:ative)?s?\d*")
_ID = re.compile(r"(?i)(?:.*[\s_-])?(?:[a-z]?ids?|idx|index)|\d+|unnamed.*")
_MAY_JUDGE = re.compile("|".join(("neg", "wrong", "label", "duplicate", "distance", *SCORE_NAMES)))
_GRADE = re.compile(r"(?i)[-+]?\d(?:[.,]\d+)?|true|false|yes|no|y|n")
_SPELLED_LIST = re.compile(r"""(?s)\[\s*(?:["'].*["']\s*)?\]""")
_MOST_CLASSES = 10


def read_examples(file: TableFile, columns: Sequence[str] | None) -> Iterator[Example]:
    """A missing score is None, and a missing negative is left out."""
    if file.is_translators:
        yield from file.read(columns)
        return
    table = _opened(file, columns)
    first, second, *others = table.columns
    for column in (first, second):
        _check_texts(table, column, is_chosen=columns is not None)
    has_scores = _are_scores(table, others)
    if not has_scores and _NEGATIVE.fullmatch(name_key(second.name)):
        raise InputError(
            f"{file.path}: {second.name!r:.60} would be learned as the match of "
            f"{first.name!r:.60}. Choose the anchor, its positive, and then any negatives with "
            "`columns`."
        )
    has_commas = has_scores and any(map(labels.has_decimal_comma, _cells(table, others[0])))
    for record in counted_records(table):
        rest = [_score(others[0], record, has_commas)] if has_scores else _negatives(others, record)
        yield first.text(record), second.text(record), *rest


def plain(text: str) -> str:
    """Equal for texts that differ only in spacing or in the spelling of accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def has_score(example: Example) -> bool:
    return len(example) == 3 and not isinstance(example[2], str)


def is_whole(example: Example) -> bool:
    """Whether it has both texts, and the score if it is of that kind."""
    lacks_score = has_score(example) and labels.is_blank(example[2])
    return bool(example[0].strip() and example[1].strip()) and not lacks_score


def evaluation_columns(examples: Sequence[Example]) -> list[Any]:
    """The arguments of `Embedder.evaluate`, from the examples that training would take too."""
    whole = list(filter(is_whole, examples))
    if skipped := len(examples) - len(whole):
        warnings.warn(f"Rows that lack a text or a score are left out: {skipped}.", stacklevel=2)
    texts, pairs = ([example[side] for example in whole] for side in (0, 1))
    rest = [cell for example in whole for cell in example[2:]]
    return [texts, rest, pairs] if any(map(has_score, examples)) else [texts, None, pairs, rest]


def _opened(file: TableFile, columns: Sequence[str] | None) -> Table:
    """Without `columns`, no column that may change what is learned is left out."""
    if columns is not None:
        return file.open(columns, _SHAPES)
    try:
        table = file.open(None, _SHAPES, count=3)
    except InputError:
        table = file.open(None, _SHAPES)
        if len(table.names) > 2:
            raise
    others = [name for name in table.names if name not in {a.path[0] for a in table.columns}]
    if table.shape:
        negatives = [name for name in others if _NEGATIVE.fullmatch(name_key(name))]
        table.columns += map(table.column, negatives)
        others = [name for name in others if name not in negatives and not _ID.fullmatch(name)]
        if len(table.shape) == 3:
            others = []  # It has its score, and anything beside that is a remark.
        elif table.shape in _MATCHES:
            others = [name for name in others if _may_judge(table, name)]
    if others:
        raise InputError(
            f"{file.path} has {others!r:.200} beside {[a.name for a in table.columns]!r:.200}. "
            "Choose two texts, and then any negatives or a score, with `columns`."
        )
    return table


def _may_judge(table: Table, name: str) -> bool:
    """Whether a column may say that some pairs do not match, as one of 0 and 1 does."""
    cells = [record.fields.get(name) for record in table.sample]
    filled = [str(cell).strip() for cell in cells if not labels.is_missing_number(cell)]
    has_grades = bool(filled) and all(map(_GRADE.fullmatch, filled))
    return has_grades or bool(_MAY_JUDGE.search(name_key(name)))


def _check_texts(table: Table, column: Column, is_chosen: bool) -> None:
    """For a pair's first or second column. Codes count as texts only if the user chose them."""
    cells = _cells(table, column)
    are_numbers = bool(cells) and all(map(labels.looks_like_number, cells))
    if are_numbers or (holds_ids(cells) and not is_chosen):
        raise InputError(
            f"{table.path}: {column.name!r:.60} holds {'numbers' if are_numbers else 'ids'}, where "
            "an embedder needs texts. Choose two texts, and then any negatives or a score, with "
            "`columns`."
        )
    _check_not_lists(table, column)


def _check_not_lists(table: Table, column: Column) -> None:
    """pandas writes a list into a cell as Python or NumPy prints it, which may leave items out."""
    cells = [str(cell).strip() for cell in _cells(table, column)]
    if cells and all(map(_SPELLED_LIST.fullmatch, cells)):
        raise InputError(
            f"{table.path}: the column {column.name!r:.60} has lists that are written as text, "
            f"such as {cells[0]:.60}. Give each positive a row and each negative a column, or "
            "keep lists of negatives in JSON Lines or Parquet."
        )


def _are_scores(table: Table, columns: list[Column]) -> bool:
    """Whether the columns after the two texts are one of scores, or else all of negatives."""
    for column in columns:
        _check_not_lists(table, column)
    kinds = [_holds_scores(table, column) for column in columns]
    if any(kinds) and len(kinds) > 1:
        raise InputError(
            f"{table.path} has {[each.name for each in columns]!r:.200}, but an embedder learns "
            "either from negatives or from one score. Choose with `columns`."
        )
    return any(kinds)


def _holds_scores(table: Table, column: Column) -> bool:
    key, cells = name_key(column.name), _cells(table, column)
    is_negative, is_score = bool(_NEGATIVE.fullmatch(key)), any(a in key for a in SCORE_NAMES)
    known = [cell for cell in cells if not labels.is_missing_number(cell)]
    numbers = [a for a in known if isinstance(a, bool) or labels.looks_like_number(a)]
    distinct = {labels.one_label(str(cell).strip()) for cell in known}
    doubt = None
    if "distance" in key:
        doubt = "distances, but a score must be higher where the texts are more alike"
    elif not known or (is_score and 2 * len(numbers) > len(known)):
        return is_score or key in CLASS_NAMES
    elif len(numbers) == len(known):
        if is_negative or (_ID.fullmatch(column.name) and not column.name.isdecimal()):
            doubt = "numbers that may be ids. A negative must be the text itself"
        elif distinct in ({"0", "1", "2"}, {"-1", "0", "1", "2"}):
            doubt = (
                "0, 1 and 2, which may be classes such as entailment and contradiction. If a "
                "higher one means that the texts are more alike, name the column 'score'"
            )
        else:
            return True
    elif 2 * len(numbers) > len(known):
        stray = next(cell for cell in known if cell not in numbers)
        doubt = f"numbers, but also {stray!r:.60}. It must hold only scores, or only negatives"
    elif is_score or key in CLASS_NAMES or holds_ids(known):
        doubt = f"{known[0]!r:.60}, which is neither a score nor the text of a negative"
    elif not is_negative and len(distinct) <= min(_MOST_CLASSES, len(known) / 3):
        doubt = (
            f"only {labels.listed(sorted(distinct))}, which may be classes. If they are texts "
            "that do not match, name the column 'negative'"
        )
    if doubt:
        raise InputError(f"{table.path}: the column {column.name!r:.60} has {doubt}.")
    return False


def _cells(table: Table, column: Column) -> list[Any]:
    """The first that are filled. A list gives its items."""
    values = (column.value(record) for record in table.sample)
    cells = (cell for value in values for cell in (value if isinstance(value, list) else [value]))
    return [cell for cell in cells if not labels.is_blank(cell)]


def _score(column: Column, record: Record, has_commas: bool) -> float | None:
    cell = labels.with_decimal_point(column.value(record)) if has_commas else column.value(record)
    try:
        return None if labels.is_missing_number(cell) else labels.score_of(cell)
    except InputError:
        raise InputError(
            f"{record.where}: {column.name!r:.60} is {cell!r:.60}, not a number for a score."
        ) from None


def _negatives(columns: list[Column], record: Record) -> list[str]:
    texts: list[str] = []
    for column in columns:
        cell = column.value(record)
        is_list = isinstance(cell, list) and all(isinstance(each, str) for each in cell)
        texts += cell if is_list else [column.text(record)]
    return [text for text in texts if text.strip()]
