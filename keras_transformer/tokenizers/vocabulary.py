"""What every tokenizer can do, and what follows from that."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

# No piece is this long, so a longer text is over a limit without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 64
# Bytes that are a line break, a tab or the like, T5's sentinels, and ids that have no piece.
_NO_OUTPUT = re.compile(r"<0x([01][0-9A-F]|20|7F)>|<extra_id_\d+>|")
_SURROGATE = re.compile("[\ud800-\udfff]")


class SpecialIds(NamedTuple):
    """The defaults are those of the vocabularies that we learn. `start` may equal another id."""

    pad: int = 0
    unknown: int = 1
    start: int = 2
    end: int = 3

    def as_model_arguments(self) -> dict[str, int]:
        return {"pad_token_id": self.pad, "start_token_id": self.start, "end_token_id": self.end}


class Tokens(NamedTuple):
    """A text or a pair of texts as an encoder reads it, special tokens included."""

    ids: list[int]
    segments: list[int]  # 0 in the first text, and 1 in the second
    offsets: list[tuple[int, int]]  # Each token's characters in its text; (0, 0) for a special one
    truncated: bool


class Vocabulary(Protocol):
    """All that tasks, training, folders and exports know of a tokenizer.

    `Tokenizer` is one, and explains the members. Another kind also needs a line in `stored.py`,
    and for a SavedModel one in `keras_transformer/tokenizers/graph/forms.py`.
    """

    @property
    def files(self) -> dict[str, bytes]: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def special_ids(self) -> SpecialIds: ...

    @property
    def reserved_tokens(self) -> tuple[str, ...]: ...

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]: ...

    def tokenize(
        self,
        texts: Sequence[str],
        pairs: Sequence[str] | None = None,
        *,
        max_length: int | None = None,
    ) -> list[Tokens]: ...

    def decode(self, token_ids: Iterable[Iterable[int]]) -> list[str]: ...

    def pieces(self, token_ids: Iterable[int]) -> list[str]: ...


def encode_start(
    vocabulary: Vocabulary, texts: Sequence[str], limit: int, *, target: bool = False
) -> list[list[int]]:
    """`encode`, but of a huge text only as much as it takes to pass `limit` tokens."""
    starts = [text[: limit * MAX_CHARACTERS_PER_TOKEN] for text in texts]
    return vocabulary.encode(starts, target=target)


def readable_pieces(vocabulary: Vocabulary, token_ids: Iterable[int]) -> list[str]:
    """`pieces`, with a byte that is a printable character shown as that character."""
    characters = {f"<0x{byte:02X}>": chr(byte) for byte in range(0x21, 0x7F)}
    return [characters.get(piece, piece) for piece in vocabulary.pieces(token_ids)]


def suppressed_ids(vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that no translation may hold."""
    pieces = vocabulary.pieces(range(vocabulary.vocabulary_size))
    barred = (token_id for token_id, piece in enumerate(pieces) if _NO_OUTPUT.fullmatch(piece))
    return (vocabulary.special_ids.unknown, *barred)


def foreign_share(vocabulary: Vocabulary, token_ids: Sequence[int]) -> float:
    """The share of tokens that are unknown, or bytes of a character that has no piece."""
    pieces = [piece for piece in vocabulary.pieces(token_ids) if piece != "▁"]
    unknown = vocabulary.pieces([vocabulary.special_ids.unknown])[0]
    foreign = sum(piece == unknown or bool(re.fullmatch("<0x[89A-F].>", piece)) for piece in pieces)
    return foreign / max(len(pieces), 1)


def split_reserved(vocabulary: Vocabulary, text: str) -> tuple[str, str]:
    """Any reserved tokens that start a text, such as a target language's, and the rest of it."""
    rest = text
    while token := next(filter(rest.lstrip().startswith, vocabulary.reserved_tokens), None):
        rest = rest.lstrip().removeprefix(token).lstrip()
    return (text[: len(text) - len(rest)], rest) if rest else ("", text)


def without_surrogates(text: str) -> str:
    """With U+FFFD for each half of a cut emoji, which UTF-8 cannot spell."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
