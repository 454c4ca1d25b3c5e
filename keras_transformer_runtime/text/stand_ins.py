"""Carrying spans through a model that has never seen such text.

A span that acts as a word is swapped for a stand-in, and put where the model copies that. Tags,
emoji and any span whose stand-in got lost go where the model's attention points.
"""

import dataclasses
import re
from collections.abc import Callable

import regex

from keras_transformer_runtime.text import patterns
from keras_transformer_runtime.text.placement import Edit, Place, placed
from keras_transformer_runtime.text.sentences import Sentence, visible
from keras_transformer_runtime.text.spans import Span

ATTEMPTS = 3
_UNIT = regex.compile(patterns.UNIT)
_LAST_RESORT = ("DJ", "BMX", *patterns.STAND_INS)  # For places where a number makes no sense


@dataclasses.dataclass
class Disguise:
    """A sentence as the model gets it, and what is needed to undo that."""

    source: str
    spans: list[Span]
    stand_ins: list[str]  # Empty for a span that has none
    places: list[Place]  # Of each span in `source`
    in_capitals: bool = False

    def lost(self, translation: str) -> int:
        """How many stand-ins the translation lacks, or has more than once."""
        found = [_key(unit) for unit in _UNIT.findall(translation)]
        return sum(found.count(_key(each)) != 1 for each in self.stand_ins if each)

    def needs_alignment(self, translation: str) -> bool:
        return not all(self.stand_ins) or self.lost(translation) > 0

    def undone(self, translation: str, attention: Callable[[list[int], list[int]], list]) -> str:
        """The translation with every span in it once. `placement.placed` explains `attention`."""
        units = list(_UNIT.finditer(translation)) if self.spans else []
        edits, homeless = [], []
        for span, stand_in, place in zip(self.spans, self.stand_ins, self.places, strict=True):
            copies = [unit for unit in units if stand_in and _key(unit[0]) == _key(stand_in)]
            if not copies:
                homeless.append((span, place))
                continue
            # A number that the model has read may have the separators of the target language.
            text = copies[0][0] if span.kind == "number" and stand_in == span.text else span.text
            edits += [
                Edit(unit.start(), unit.end(), "" if n else text) for n, unit in enumerate(copies)
            ]
        if homeless:
            edits += placed(homeless, self.source, translation, attention)
        pieces, done = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            pieces += [translation[done : edit.start], edit.text]
            done = edit.end
        pieces.append(translation[done:])
        if self.in_capitals:
            pieces[::2] = [piece.upper() for piece in pieces[::2]]
        return "".join(pieces)


def disguised(sentence: Sentence, attempt: int) -> Disguise:
    """In the first attempt numbers stand for themselves, since most models copy most of them."""
    taken = {_key(unit) for unit in _UNIT.findall(sentence.text)} if sentence.spans else set()
    choices = _LAST_RESORT if attempt == ATTEMPTS - 1 else patterns.STAND_INS
    unused = (each for each in choices if each not in taken)
    source, done, stand_ins, places = "", 0, list[str](), []
    for span in sentence.spans:
        source += visible(sentence.text[done : span.start])
        done, stand_in = span.end, ""
        before, after = source[-1:], sentence.text[done : done + 1]
        if span.kind == "number" and not attempt and _key(span.text) not in map(_key, stand_ins):
            shown = stand_in = span.text
        elif span.is_word:
            stand_in = next(unused, "")
            shown = " " * before.isalnum() + stand_in + " " * after.isalnum()
        else:
            shown = " " * (
                span.kind == "emoji" or bool(regex.fullmatch(patterns.BLOCK_TAG, span.text))
            )
        stand_ins.append(stand_in)
        places.append(Place(len(source), before.isspace() and after.isspace()))
        source += shown
    return Disguise(source + visible(sentence.text[done:]), sentence.spans, stand_ins, places)


def _key(unit: str) -> str:
    return re.sub("[.,:/-]", " ", unit)
