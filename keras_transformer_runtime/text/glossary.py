"""Terms and their fixed translations."""

import csv
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import PathLike
from keras_transformer_runtime.lines import read_lines


def read_glossary(path: PathLike) -> dict[str, str]:
    """UTF-8 lines of a term, a tab and its translation. A `.csv` has commas or semicolons."""
    lines = list(read_lines(Path(path), advice="Save it as UTF-8."))
    delimiter = "\t"
    if Path(path).suffix.lower() == ".csv":
        delimiter = max(";,\t", key=lambda each: sum(each in line for line in lines))
    pairs = []
    for number, line in enumerate(lines, 1):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, strict=True), [])
        except csv.Error:  # Its quotes are text.
            cells = line.split(delimiter)
        cells = [cell for cell in cells if cell.strip()]
        if len(cells) not in (0, 2):
            raise InputError(
                f"{path}, line {number}: a glossary needs two columns, a term and its translation, "
                f"parted by {delimiter!r}, but this is {line!r:.80}."
            )
        pairs += [(cells[0], cells[1])] if cells else []
    return checked_terms(pairs)


def checked_terms(pairs: Mapping[str, str] | Iterable[tuple[str, str]]) -> dict[str, str]:
    terms: dict[str, str] = {}
    entries: Any = pairs.items() if isinstance(pairs, Mapping) else pairs
    for entry in entries if isinstance(entries, Iterable) else [entries]:
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        if not (is_pair and all(isinstance(side, str) and side.strip() for side in entry)):
            raise InputError(f"`glossary` must hold pairs of texts, but holds {entry!r:.80}.")
        term, translation = (unicodedata.normalize("NFC", " ".join(side.split())) for side in entry)
        if terms.setdefault(term, translation) != translation:
            raise InputError(
                f"`glossary` translates {term!r:.80} both as {terms[term]!r:.80} and as "
                f"{translation!r:.80}."
            )
    return terms
