"""Finding the prompts of a call that begin alike, as with a system prompt or worked examples."""

import collections
import itertools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_transformer.tasks.generate.completion import Completion

# In tokens. A group takes two more passes over the weights, and must save more than they cost.
LEAST_SAVING = 64


class Group(NamedTuple):
    beginning: tuple[int, ...]  # It may be empty, and never holds a prompt's last token.
    rows: list[Completion]  # The shortest prompt comes first.


def common_length(*texts: Sequence[int]) -> int:
    """How many of their first tokens are the same in all."""
    return len(os.path.commonprefix(list(map(list, texts))))  # type: ignore[arg-type]


def grouped(
    completions: Sequence[Completion],
    known_length: Callable[[Sequence[int]], int] = lambda text: 0,
    least_saving: int = LEAST_SAVING,
) -> list[Group]:
    """Each prompt with the longest beginning that pays. The group that saves most comes first.

    `known_length` tells how much of a text has been read before. That may be one prompt's own.
    """
    ordered = sorted(completions, key=lambda each: each.prompt[:-1])
    texts = [each.prompt[:-1] for each in ordered]
    rows = collections.defaultdict[tuple[int, ...], list[Completion]](list)
    for row, text, shared in zip(ordered, texts, _shared_lengths(texts, least_saving), strict=True):
        known = known_length(text)
        rows[tuple(text[: known if known - shared >= least_saving // 2 else shared])].append(row)
    groups = [Group(ids, sorted(its, key=lambda a: len(a.prompt))) for ids, its in rows.items()]
    return sorted(groups, key=lambda group: -len(group.rows) * len(group.beginning))


def _shared_lengths(texts: list[list[int]], least_saving: int) -> list[int]:
    """How much each of the sorted texts should share with others.

    Texts that begin alike are neighbours, so a run of them splits wherever two have least in
    common. Each part shares what the whole run does, or more if that saves enough.
    """
    overlaps = np.array([common_length(*pair) for pair in itertools.pairwise(texts)])
    lengths, runs = [0] * len(texts), [(0, len(texts), 0)]
    while runs:
        start, stop, shared = runs.pop()
        if stop - start == 1:
            lengths[start] = shared
            continue
        within = overlaps[start : stop - 1]
        common = int(within.min())
        if len(within) * (common - shared) >= least_saving:
            shared = common
        cuts = [start, *(start + 1 + np.flatnonzero(within == common)), stop]
        runs += [(first, last, shared) for first, last in itertools.pairwise(cuts)]
    return lengths
