"""Holding a share of the training text out, for a run that has no validation text.

A run resumes on the same rows only while the same texts are chosen, so this choice is frozen.
"""

import collections
import functools
import hashlib
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.preprocessor import Example

# The classes that an example teaches, or None if it cannot be scored
ClassesOf = Callable[[Example], Iterable[str] | None]

FEWEST_TEXTS = 200  # Of fewer, a share is too small to rank models by, and training misses it.
_MOST_COPIES = 5  # Times the mean. A text that comes more often would sway the score.


class Split(NamedTuple):
    corpora: list[BaseCorpus]  # Without the examples that are held out
    held_out: list[Example]
    share: float  # The one that was aimed at
    total: int  # The examples that can be scored, on both sides


def usual_share(texts: int) -> float:
    """A tenth at most, and less of more: 400 of 10,000 texts, and 4,000 of a million."""
    return round(min(0.1, 4 / math.sqrt(texts)), 4) if texts >= FEWEST_TEXTS else 0.0


def hold_out(
    corpora: Sequence[BaseCorpus], classes_of: ClassesOf, share: float | None, seed: int
) -> Split:
    """Takes `share` of the distinct texts of each class, by default `usual_share`.

    An example is its texts and then its answer. Examples with equal texts stay together, and each
    class and each corpus keeps a text for training. The order of the rows does not matter.
    """
    copies = collections.Counter[bytes]()
    classes = collections.defaultdict[bytes, set[str]](set)
    sources = collections.defaultdict[bytes, set[int]](set)
    for number, corpus in enumerate(corpora):
        for example in corpus:
            if (found := classes_of(example)) is not None:
                key = _key(example, seed)
                copies[key] += 1
                classes[key].update(found)
                sources[key].add(number)
    share = usual_share(len(copies)) if share is None else share
    if not (chosen := _choose(copies, classes, sources, share)):
        return Split(list(corpora), [], 0.0, copies.total())

    def rest_of(corpus: BaseCorpus) -> Iterator[Example]:
        return (example for example in corpus if _key(example, seed) not in chosen)

    mark = ("without", hashlib.sha256(b"".join(sorted(chosen))).hexdigest())
    rest = [BaseCorpus(a.name, functools.partial(rest_of, a), a.identity + mark) for a in corpora]
    held_out = [
        example
        for corpus in corpora
        for example in corpus
        if _key(example, seed) in chosen and classes_of(example) is not None
    ]
    return Split(rest, held_out, share, copies.total())


def _choose(
    copies: collections.Counter[bytes],
    classes: dict[bytes, set[str]],
    sources: dict[bytes, set[int]],
    share: float,
) -> set[bytes]:
    """Lines the texts up by their rarest class, at random within it, and takes every so many."""
    left = collections.Counter(a for key in copies for a in (*classes[key], *sources[key]))
    rarest = {
        key: min(((left[name], name) for name in names), default=(len(copies), ""))
        for key, names in classes.items()
    }
    most_copies = _MOST_COPIES * copies.total() / max(len(copies), 1)
    chosen, owed = set(), 0.5
    for key in sorted(copies, key=lambda key: (rarest[key], key)):
        owed = min(owed, 1) + share  # One class does not make up for all that others cannot give.
        groups = (*classes[key], *sources[key])
        if owed >= 1 and copies[key] <= most_copies and all(left[each] > 1 for each in groups):
            chosen.add(key)
            left.subtract(groups)
            owed -= 1
    return chosen


def folded(text: str) -> str:
    """Equal for texts that differ only in case, spacing or the spelling of accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()).casefold())


def _key(example: Example, seed: int) -> bytes:
    texts = map(folded, example[:-1])
    return hashlib.sha256("\n".join([str(seed), *texts]).encode(errors="replace")).digest()[:12]
