"""Pairs of texts and labelled texts, from a table whose columns have names that we know."""

import collections
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from keras_transformer.data import labels
from keras_transformer.data.headers import name_key
from keras_transformer.data.records import Record
from keras_transformer.data.table_file import TableFile
from keras_transformer.data.tables import Column, Table
from keras_transformer.errors import InputError

PAIR_SHAPES = [
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("source_text", "target_text"),
    ("input", "output"),
    ("input", "target"),
    ("input_text", "target_text"),
    ("prompt", "completion"),
    ("question", "answer"),
    *((text, "translation") for text in ("text", "source", "original")),
    *((text, "summary") for text in ("text", "document", "article", "dialogue")),
    ("article", "highlights"),
]

TEXT_NAMES = ("text", "sentence", "review", "message", "tweet", "utterance", "content", "document")
TEXT_PAIRS = [
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    *itertools.product(("query", "question"), ("text", "sentence", "passage", "document")),
]
_SECOND_TEXTS = {name_key(second) for _, second in TEXT_PAIRS if second not in TEXT_NAMES}
_SECOND_TEXTS |= {"context"}
CLASS_NAMES = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
SCORE_NAMES = ("score", "similarity", "relevance", "rating")
LABEL_SHAPES = [
    (*texts, label)
    for texts in [*((name,) for name in TEXT_NAMES), *TEXT_PAIRS]
    for label in (*CLASS_NAMES, *SCORE_NAMES)
]
_TOTALS = ("total", "grand total", "sum", "average", "mean", "summe", "gesamt", "ergebnis")
_WEIGHT_NAMES = ("weight", "sampleweight")


def read_pairs(file: TableFile, columns: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    """(source, target)."""
    if file.is_translators:
        yield from file.read(columns)
        return
    table = file.open(columns, PAIR_SHAPES)
    if table.shape and "instruction" in map(name_key, table.names):
        raise InputError(
            f"{file.path} has an 'instruction' beside {list(table.shape)}, which only "
            "`task=generate` reads. To leave it out, choose two `columns`."
        )
    for record in counted_records(table):
        source, target = table.texts(record)
        yield source, target


def read_labelled(
    file: TableFile, columns: Sequence[str] | None, pairs: bool = False
) -> Iterator[tuple[Any, ...]]:
    """(text, label) or (text, pair, label). A label is a name, a number, a list of them or None."""
    shapes = [shape for shape in LABEL_SHAPES if len(shape) == 3 or not pairs]
    table = file.open(columns, shapes, count=3 if pairs else 2, has_labels=True)
    *texts, answer = table.columns
    if table.shape and len(texts) == 1 and _SECOND_TEXTS & set(map(name_key, table.names)):
        raise InputError(
            f"{file.path} may have a second text beside {list(table.shape)}, among "
            f"{table.names!r:.200}. Choose the text, any second text and the label with `columns`."
        )
    cells = [cell for cell in map(answer.value, table.sample) if not labels.is_missing_number(cell)]
    are_numbers = bool(cells) and all(map(labels.looks_like_number, cells))
    # In a column of any other name, `4,75` may be the classes 4 and 75.
    is_score = any(name in name_key(answer.name) for name in SCORE_NAMES)
    has_commas = is_score and any(map(labels.has_decimal_comma, cells))
    unlabelled, first_unlabelled, record = 0, "", None
    for record in counted_records(table):
        label = _label(answer, record)
        if labels.is_missing_number(label) if are_numbers else labels.is_blank(label):
            if label is not None and str(label).strip():
                first_unlabelled = first_unlabelled or f"{record.where} has {label!r}"
                label, unlabelled = None, unlabelled + 1
        elif has_commas:
            label = labels.with_decimal_point(label)
        yield (*(column.text(record) for column in texts), label)
    last = texts[0].text(record).strip() if record and are_numbers else ""
    if last.rstrip(":").casefold() in _TOTALS:
        raise InputError(
            f"{file.path} ends with the row {last!r}, which may sum up the others. Remove it, or "
            "move it up if it is an example."
        )
    if unlabelled:
        warnings.warn(
            f"{first_unlabelled}, which counts as no label. Such cells: {unlabelled}.", stacklevel=1
        )


def _label(column: Column, record: Record) -> Any:
    label = column.value(record)
    if labels.is_nested(label):
        raise InputError(
            f"{record.where}: {column.name!r:.60} is {label!r:.80}. A label must be a name, a "
            "number, or a list of those."
        )
    # Dates and Parquet's decimals come as they are written.
    return label if isinstance(label, str | int | float | list | None) else str(label)


def counted_records(table: Table) -> Iterator[Record]:
    """Follows or refuses the other keys that say how much a record counts."""
    chosen = {column.path[0] for column in table.columns}
    weights = [name for name in table.names if name_key(name) in _WEIGHT_NAMES and table.shape]
    skipped = collections.Counter[str]()
    for record in table:
        verdict = None if "answer" in chosen else record.fields.get("answer")
        if verdict in ("reject", "ignore"):  # Prodigy keeps what was turned down.
            skipped[verdict] += 1
            continue
        for name in weights:
            weight = record.fields.get(name)
            if not labels.is_blank(weight) and labels.one_label(str(weight).strip()) != "1":
                raise InputError(
                    f"{record.where} has the {name} {weight!r:.40}, but all examples count the "
                    "same. To leave it out, choose the others with `columns`."
                )
        yield record
    if skipped:
        counts = " and ".join(f"{count} marked {name!r}" for name, count in skipped.items())
        warnings.warn(f"{table.path}: skipped records, {counts}.", stacklevel=1)
