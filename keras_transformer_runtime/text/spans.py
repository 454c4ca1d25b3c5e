"""Finding the parts of a line that must come back as they are."""

import functools
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

import regex

from keras_transformer_runtime.text import patterns
from keras_transformer_runtime.text.options import TextOptions

_BUILT_IN = regex.compile(
    f"(?P<tag>{patterns.TAG})|(?P<emoji>{patterns.EMOJI})|(?P<word>{patterns.WORDLIKE})"
    f"|(?P<number>{patterns.NUMBER})"
)
# Scripts without spaces have no word boundaries for a term to respect.
_IN_WORD = r"[[\w\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"


class Span(NamedTuple):
    start: int
    end: int
    kind: Literal["word", "number", "tag", "emoji"]
    text: str  # What the translation gets: the same text, or the glossary's

    @property
    def is_word(self) -> bool:
        """Whether the sentence needs something in its place."""
        return self.kind in ("word", "number")


def find_spans(line: str, options: TextOptions) -> list[Span]:
    """In order. Where two overlap, the one that starts first wins, and then the longer."""
    spans: list[Span] = []
    for span in sorted(_candidates(line, options), key=lambda span: (span.start, -span.end)):
        if span.start < span.end and (not spans or spans[-1].end <= span.start):
            spans.append(span)
    return spans


def _candidates(line: str, options: TextOptions) -> Iterator[Span]:
    if options.terms:
        pattern, translations = _term_finder(tuple(options.terms.items()))
        for found in pattern.finditer(line):
            term = unicodedata.normalize("NFC", found[0])
            text = options.terms.get(term) or translations[term.casefold()]
            yield Span(found.start(), found.end(), "word", text)
    for own in options.protect_patterns:
        yield from (
            Span(each.start(), each.end(), "word", each[0]) for each in regex.finditer(own, line)
        )
    if options.protect:
        yield from (
            Span(each.start(), each.end(), each.lastgroup, each[0])
            for each in _BUILT_IN.finditer(line)
        )


@functools.lru_cache(maxsize=4)
def _term_finder(terms: tuple[tuple[str, str], ...]) -> tuple[regex.Pattern, dict[str, str]]:
    """A term in small letters also matches with capitals. One with capitals must have them."""
    spellings = set()
    for term, _ in terms:
        cases = (term, term.capitalize(), term.title(), term.upper()) if term.islower() else (term,)
        spellings |= {
            unicodedata.normalize(form, each) for each in cases for form in ("NFC", "NFD")
        }
    longest_first = "|".join(map(regex.escape, sorted(spellings, key=len, reverse=True)))
    edge = f"(?!(?<={_IN_WORD}){_IN_WORD})"
    by_folded = {
        unicodedata.normalize("NFC", case).casefold(): translation
        for term, translation in terms
        if term.islower()
        for case in (term, term.upper())
    }
    return regex.compile(f"{edge}(?:{longest_first}){edge}", regex.V1), by_folded
