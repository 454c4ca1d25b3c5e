"""The text normalisation that is stored inside our SentencePiece models.

SentencePiece's default, NFKC, turns `m²` into `m2`, and it has no NFC. These rules compose accents
and make every kind of line break a space, so that Python, TF Serving and CTranslate2 all do.
"""

import itertools
import sys
import unicodedata
from collections.abc import Iterator

_SEPARATORS = "\t\n\v\f\r\x1c\x1d\x1e\x1f\x85\u2028\u2029"


def rules_tsv() -> str:
    """The rules in the format of SentencePiece's `normalization_rule_tsv`."""
    rules = dict(_compositions()) | dict.fromkeys(_SEPARATORS, " ") | {"\ufeff": ""}
    return "".join(f"{_hex(old)}\t{_hex(new)}\n" for old, new in rules.items())


def _compositions() -> Iterator[tuple[str, str]]:
    for character in map(chr, range(sys.maxunicode + 1)):
        decomposed = unicodedata.normalize("NFD", character)
        if decomposed == character:
            continue
        composed = unicodedata.normalize("NFC", character)
        spellings = [character]
        # Keyboards also give marks in another order, or some of them already composed.
        for marks in itertools.permutations(decomposed[1:]):
            letters = decomposed[0] + "".join(marks)
            for cut in range(1, len(letters)):
                spellings.append(unicodedata.normalize("NFC", letters[:cut]) + letters[cut:])
        for spelling in spellings:
            if spelling != composed and unicodedata.normalize("NFC", spelling) == composed:
                yield spelling, composed


def _hex(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)
