"""Where in a translation a tag belongs, or anything else that the model did not copy."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import regex

from keras_transformer_runtime.text import patterns
from keras_transformer_runtime.text.spans import Span

_UNIT = regex.compile(patterns.UNIT)
_TAG_NAME = regex.compile(r"<?/?([^\s/>]*)")


class Place(NamedTuple):
    offset: int  # In the source as the model saw it
    is_spaced: bool  # Whether the span stood apart from the words on both sides


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def placed(
    spans: list[tuple[Span, Place]],
    source: str,
    translation: str,
    attention: Callable[[list[int], list[int]], list],
) -> list[Edit]:
    """An insertion for each span, such that tags stay nested.

    `attention` takes the offsets at which the words of source and translation end, and gives
    the (target words, source words) weights.
    """
    words = list(_UNIT.finditer(translation))
    source_ends = [word.end() for word in _UNIT.finditer(source)]
    if not (words and source_ends):
        return [Edit(len(translation), len(translation), " " + span.text) for span, _ in spans]
    weights = np.array(attention(source_ends, [word.end() for word in words])) + 1e-9
    weights /= np.sqrt(weights.sum(axis=0))  # Some words draw attention from everywhere.
    weights /= weights.sum(axis=1, keepdims=True)
    before = [bisect.bisect_right(source_ends, place.offset) for _, place in spans]
    partners = _partners([span for span, _ in spans])

    offsets = []
    for index, (span, _) in enumerate(spans):
        here, is_closing = before[index], span.text.startswith("</")
        if is_closing or index in partners:
            there = before[partners[index]] if index in partners else 0
            first, last = _best_run(weights, min(here, there), max(here, there))
        else:
            first, last = _best_run(weights, here, here + 1)
        at_end = is_closing or here == len(source_ends)
        offsets.append(words[last].end() if at_end else words[first].start())
    tags = [index for index, (span, _) in enumerate(spans) if span.kind == "tag"]
    for opening, closing in partners.items():
        if opening < closing:  # A pair widens to hold the tags that it held.
            held = [offsets[index] for index in tags if opening <= index <= closing]
            offsets[opening], offsets[closing] = min(held), max(held)
    nesting = _enclosing(tags, partners)
    if nesting is None or nesting != _enclosing(sorted(tags, key=offsets.__getitem__), partners):
        for index, offset in zip(tags, sorted(offsets[index] for index in tags), strict=True):
            offsets[index] = offset
    return [
        Edit(offset, offset, _spaced(span, place, translation[offset : offset + 1]))
        for (span, place), offset in zip(spans, offsets, strict=True)
    ]


def _best_run(weights: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """The first and last of the target words that look most at the source words start to stop."""
    start = min(start, weights.shape[1] - 1)
    shares = weights[:, start : max(stop, start + 1)].sum(axis=1)
    totals = np.concatenate([[0], np.cumsum(shares - 0.6 * shares.max())])
    last = int(np.argmax(totals[1:] - np.minimum.accumulate(totals[:-1])))
    return int(np.argmin(totals[: last + 1])), last


def _partners(spans: list[Span]) -> dict[int, int]:
    """For each tag that is opened and closed among `spans`, the index of its other half."""
    partners: dict[int, int] = {}
    open_tags: dict[str, list[int]] = {}
    for index, span in enumerate(spans):
        if span.kind == "tag" and not span.text.endswith("/>"):
            waiting = open_tags.setdefault(_TAG_NAME.match(span.text)[1], [])
            if not span.text.startswith("</"):
                waiting.append(index)
            elif waiting:
                partners |= {index: waiting[-1], waiting.pop(): index}
    return partners


def _enclosing(tags: list[int], partners: dict[int, int]) -> dict[int, int] | None:
    """With the tags in this order, the pair round each pair. None if any is single, or crosses."""
    stack, enclosing = [-1], {}
    for index in tags:
        if index not in partners:
            return None
        if partners[index] > index:
            enclosing[index] = stack[-1]
            stack.append(index)
        elif stack.pop() != partners[index]:
            return None
    return enclosing


def _spaced(span: Span, place: Place, following: str) -> str:
    if span.kind == "tag" and not place.is_spaced:
        return span.text
    return f"{span.text} " if following.isalnum() else f" {span.text}"
