"""Labels as people's tables have them: names in any spelling, lists of names, and numbers."""

import collections
import contextlib
import json
import math
import numbers
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.tokenizers.vocabulary import without_surrogates

_MOST_SHOWN = 5
_MOST_PLAIN_CLASSES = 20
_BLANKS = ("", "NaN", "<NA>", "NaT", "#N/A")  # What pandas and Excel show for no value
_MISSING_NUMBERS = ("nan", "na", "n/a", "null", "none", "-", "?", ".")
_NUMBER = re.compile(r"[-+−]?[$€£]?[.,]?\d[\d.,\s]*+(?:[eE][-+]?\d+)?[%$€£]?")
_DECIMAL_COMMA = re.compile(r"\s*+[-+]?\d++,\d++\s*+")
_THOUSANDS = re.compile(r"\s*+[-+]?[1-9]\d{0,2},\d{3}\s*+")


def is_blank(value: Any) -> bool:
    """None, an empty cell, or the NaN and NA that NumPy and pandas have for one."""
    is_nan = isinstance(value, numbers.Real) and value != value
    return value is None or is_nan or str(value).strip() in _BLANKS


def is_missing_number(value: Any) -> bool:
    """For a column of numbers. Among names, `NA` or `none` may well be a class."""
    return is_blank(value) or str(value).strip().lower() in _MISSING_NUMBERS


def one_label(value: Any) -> str:
    """The same for 1, 1.0 and "1.00", and for the ways in which Unicode can spell an accent."""
    if isinstance(value, Mapping):
        raise InputError(f"A label must be a name or a number, but one is {value!r:.80}.")
    if isinstance(value, list | tuple | set) or getattr(value, "ndim", 0) > 0:
        raise InputError(
            f"A text has the labels {value!r:.80}, where the model takes one. For several, train "
            "with `problem_type=multi_label`."
        )
    text = unicodedata.normalize("NFC", without_surrogates(str(value)))
    return re.sub(r"^(-?\d++)\.0++$", r"\1", text)


def several_labels(value: Any) -> list[str]:
    """From a list, or from a cell such as `a|b`, `a, b` or `['a', 'b']`."""
    if is_blank(value):
        return []
    if not isinstance(value, str):
        is_several = isinstance(value, Iterable) and not isinstance(value, Mapping)
        return [
            one_label(each) for each in (value if is_several else [value]) if not is_blank(each)
        ]
    cell = value.strip()
    if is_nested(cell):
        raise InputError(f"A label must be a name or a number, but one is {cell!r:.80}.")
    if is_list(cell):
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return several_labels(json.loads(cell))
        # As Python or NumPy prints a list
        if quoted := re.findall(r"'([^']+)'|\"([^\"]+)\"", cell):
            return [one_label(single or double) for single, double in quoted]
        cell = re.sub(r"(?<=\d) ++(?=\d)", ",", cell[1:-1])
    return [one_label(part.strip()) for part in re.split("[|,;]", cell) if part.strip()]


def is_list(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().startswith("[") and value.strip().endswith("]")
    return isinstance(value, list | tuple | set)


def is_nested(value: Any) -> bool:
    """Whether it is an object, or a list of objects or lists, or a cell that spells one."""
    if isinstance(value, str):
        return bool(re.match(r"""\s*+(?:\[\s*+[\[{]|\{\s*+["'])""", value))
    parts = value if isinstance(value, list) else ()
    return isinstance(value, dict) or any(isinstance(part, dict | list | tuple) for part in parts)


def label_keys(value: Any) -> set[str]:
    """What two cells share if they have a label in common."""
    try:
        return set(map(_key, several_labels(value)))
    except InputError:
        return {str(value)}


def score_of(value: Any) -> float:
    if has_decimal_comma(value):
        return float(value.replace(",", "."))
    if not _is_number(value):
        raise InputError(f"The model gives a score, but a text has the label {value!r:.80}.")
    return float(value)


def has_decimal_comma(value: Any) -> bool:
    """As `4,75` has. The comma of `4,750` may mark thousands."""
    is_text = isinstance(value, str)
    return bool(is_text and _DECIMAL_COMMA.fullmatch(value) and not _THOUSANDS.fullmatch(value))


def with_decimal_point(value: Any) -> Any:
    """For a column that has decimal commas elsewhere, so that `4,750` has one too."""
    has_comma = isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value)
    return value.replace(",", ".") if has_comma else value


def looks_like_number(value: Any) -> bool:
    """However it is written, such as `4,75` or `12%`."""
    return bool(_NUMBER.fullmatch(str(value).strip()))


def are_numbers(values: Iterable[Any]) -> bool:
    return all(map(_is_number, values))


def _is_number(value: Any) -> bool:
    try:
        return isinstance(value, str | numbers.Real) and math.isfinite(float(value))
    except (ValueError, OverflowError):
        return False


def check_one_label_each(values: collections.Counter[Any]) -> None:
    """Refuses a column that may hold something else than classes, if nobody has said that it does.

    Args:
        values: How often each cell comes.
    """
    _check_not_scores(values)
    if len(values) > max(values.total() / 2, _MOST_PLAIN_CLASSES):
        raise InputError(
            f"Most texts have a label of their own, such as {next(iter(values))!r:.60}. Choose the "
            "text, any second text and the label with `columns`, or give `problem_type`."
        )
    lists = {value: several_labels(value) for value in values}
    seen = collections.Counter(part for parts in lists.values() for part in set(parts))
    for value, parts in lists.items():
        if len(parts) > 1 and all(seen[part] > 1 for part in parts):
            raise InputError(
                f"{value!r:.80} may be one label or several. Pass `problem_type=single_label` or "
                "`problem_type=multi_label`."
            )


def _check_not_scores(values: collections.Counter[Any]) -> None:
    numeric = [value for value in values if looks_like_number(value)]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", str(value)[:40]) for value in numeric)
    strays = [value for value in values if not _is_number(value)]
    if strays and has_fractions and 2 * len(numeric) > len(values):
        stray = min(strays, key=has_decimal_comma)
        advice = (
            "If its comma marks decimals, pass `problem_type=regression`. If it parts labels, pass "
            "`problem_type=multi_label`."
            if has_decimal_comma(stray)
            else "Correct it, or pass `problem_type=single_label` if they are classes."
        )
        raise InputError(f"The labels look like scores, but one is {stray!r:.60}. {advice}")
    distinct = set() if strays else set(map(float, values))
    # The numbers of classes count up from 0 or 1, with few gaps.
    if len(distinct) > _MOST_PLAIN_CLASSES and (
        min(distinct) < -1 or min(distinct) > 1 or max(distinct) > 2 * len(distinct)
    ):
        raise InputError(
            f"The labels are {len(distinct)} numbers from {min(distinct):g} to {max(distinct):g}. "
            "Pass `problem_type=regression` for scores, or `problem_type=single_label` for classes."
        )


def distinct_labels(counts: collections.Counter[str]) -> list[str]:
    """Sorted. Of spellings that differ only in case or spaces, the commonest stands for all."""
    chosen: dict[str, str] = {}
    for label, _ in counts.most_common():
        chosen.setdefault(_key(label), label.strip())
    labels = list(chosen.values())
    return sorted(labels, key=float) if are_numbers(labels) else sorted(labels)


def check_distinct(labels: Iterable[str]) -> None:
    """For the labels of a new head."""
    seen: dict[str, str] = {}
    for label in labels:
        if _key(label) in seen:
            raise InputError(
                f"`labels` has {seen[_key(label)]!r:.60} and {label!r:.60}, which differ at most "
                "in case or spaces, and so count as one."
            )
        seen[_key(label)] = label


class Spelling:
    """Finds a model's label for a label in the data, whatever its case and spaces."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = set(labels)
        self.required: set[str] = set()  # What `require` was given, as it was spelled
        self._by_key = {_key(label): label for label in sorted(self._labels)}

    def __contains__(self, label: str) -> bool:
        return _key(label) in self._by_key

    def __call__(self, label: str) -> str:
        """One that the model lacks comes back as it is."""
        return label if label in self._labels else self._by_key.get(_key(label), label)

    def require(self, label: str) -> str:
        if label not in self:
            raise InputError(
                f"The model has no label {label!r:.80}. It has {listed(sorted(self._labels))}."
            )
        self.required.add(label)
        return self(label)

    def warn_of_variants(self, labels: Iterable[str]) -> None:
        if variants := sorted({label for label in labels if self(label) != label}):
            shown = ", ".join(f"{a!r:.60} as {self(a)!r:.60}" for a in variants[:_MOST_SHOWN])
            more = ", and so on" if len(variants) > _MOST_SHOWN else ""
            warnings.warn(
                f"Labels that differ only in case or spaces count as one: {shown}{more}.",
                stacklevel=3,
            )

    def check_answers(self, labels: Iterable[str]) -> None:
        """For the right labels of an evaluation."""
        given = set(labels)
        self.warn_of_variants(given)
        unknown = sorted(label for label in given if label not in self)
        if unknown and len(unknown) == len(given):
            raise InputError(
                f"The model has none of the labels {listed(unknown)}. It has "
                f"{listed(sorted(self._labels))}."
            )
        if unknown:
            warnings.warn(
                f"The model is not trained on the labels {listed(unknown)}, so it can only get "
                "those wrong.",
                stacklevel=3,
            )


def listed(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _MOST_SHOWN} more" if len(labels) > _MOST_SHOWN else ""
    return ", ".join(f"{label!r:.60}" for label in labels[:_MOST_SHOWN]) + more


def _key(label: str) -> str:
    return one_label("".join(unicodedata.normalize("NFKC", label).split())).casefold()
