"""Cutting a line into the sentences that a model is to translate."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import regex
import sentencex

from keras_transformer_runtime.text import patterns
from keras_transformer_runtime.text.options import TextOptions
from keras_transformer_runtime.text.spans import Span, find_spans

_LETTER = regex.compile(patterns.LETTER)
_BLOCK_TAG = regex.compile(patterns.BLOCK_TAG)
_INVISIBLE, _IDLE_JOINERS = regex.compile(patterns.INVISIBLE), regex.compile(patterns.IDLE_JOINERS)


class Sentence(NamedTuple):
    text: str
    spans: list[Span]  # At places in `text`


def cut_line(line: str, options: TextOptions) -> list[str | Sentence]:
    """The sentences, and between them what is copied: spaces, outer tags, text without letters."""
    spans = find_spans(line, options)
    if not (spans or options.split_sentences or options.protect):
        return [Sentence(line, [])]
    masked = _replaced(line, [(span, _mask(span)) for span in spans])
    free = _replaced(line, [(span, " " * (span.end - span.start)) for span in spans])
    starts = [span.start for span in spans]

    def inside(start: int, end: int) -> list[Span]:
        chosen = spans[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]
        return [span._replace(start=span.start - start, end=span.end - start) for span in chosen]

    def copied(start: int, end: int) -> str:
        return _replaced(line[start:end], [(span, span.text) for span in inside(start, end)])

    parts: list[str | Sentence] = []
    done = 0
    ranges = sentence_ranges(masked, options.source_language) if options.split_sentences else None
    for start, end in [_trimmed(masked, 0, len(line))] if ranges is None else ranges:
        needs_letters = options.protect or inside(start, end)
        if start < end and (_LETTER.search(free, start, end) or not needs_letters):
            parts += [copied(done, start), Sentence(line[start:end], inside(start, end))]
            done = end
    return [*parts, copied(done, len(line))]


def sentence_ranges(text: str, language: str) -> Iterator[tuple[int, int]]:
    """Where each sentence starts and ends, without the white space round it."""
    start = 0
    for boundary in sentencex.get_sentence_boundaries(language, text):
        end = boundary["end_index"]
        last, following = text[end - 1 : end], visible(text[end : end + 8])[:1]
        # A full stop inside a word, as in a file's name, ends nothing.
        if (last.isspace() or following.isspace() or not last.isascii()) and text[
            start:end
        ].strip():
            yield _trimmed(text, start, end)
            start = end
    if text[start:].strip():
        yield _trimmed(text, start, len(text))


def visible(text: str) -> str:
    """Without the characters that show nothing, but would turn a word into bytes."""
    return (
        text
        if text.isascii() and text.isprintable()
        else _IDLE_JOINERS.sub(r"\1", _INVISIBLE.sub("", text))
    )


def _mask(span: Span) -> str:
    """As long as the span, and to the sentence splitter a number, a word or a space."""
    if span.kind == "number":
        return span.text
    filler = "x" if span.is_word else "\n" if _BLOCK_TAG.fullmatch(span.text) else " "
    return filler * (span.end - span.start)


def _replaced(text: str, replacements: list[tuple[Span, str]]) -> str:
    pieces, done = [], 0
    for span, replacement in replacements:
        pieces += [text[done : span.start], replacement]
        done = span.end
    return "".join(pieces) + text[done:]


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    piece = text[start:end]
    return start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip())
