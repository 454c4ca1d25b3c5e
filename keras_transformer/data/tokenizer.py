"""Text to subword ids and back, with SentencePiece."""

import io
import os
import random
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from keras_transformer.data.normalization import rules_tsv
from keras_transformer.errors import InputError, check_at_least
from keras_transformer.token_ids import END_ID, PAD_ID, START_ID, UNKNOWN_ID

_RESERVED_IDS: dict[str, Any] = {
    "pad_id": PAD_ID,
    "unk_id": UNKNOWN_ID,
    "bos_id": START_ID,
    "eos_id": END_ID,
}
_LONGEST_TRAINING_LINE = 4096  # In bytes
# No piece is this long, so a longer text is over the limit without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 64


class Tokenizer:
    """A SentencePiece model with padding 0, unknown 1, start 2 and end 3.

    Args:
        model: The path of a `.model` file, or its content.

    >>> tokenizer = kt.Tokenizer.train(["A dog runs.", "Ein Hund rennt."], vocabulary_size=280)
    >>> tokenizer.decode(tokenizer.encode(["5 m² for a dog"]))
    ['5 m² for a dog']
    """

    def __init__(self, model: str | os.PathLike[str] | bytes) -> None:
        name = "The tokenizer" if isinstance(model, bytes) else str(model)
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self.model_proto = model if isinstance(model, bytes) else Path(model).read_bytes()
            self._processor.load_from_serialized_proto(self.model_proto)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        except (RuntimeError, ValueError):
            raise InputError(f"{name} is not a SentencePiece model.") from None
        found = {flag: getattr(self._processor, flag)() for flag in _RESERVED_IDS}
        if found != _RESERVED_IDS:
            flags = " ".join(f"--{flag}={value}" for flag, value in _RESERVED_IDS.items())
            raise InputError(f"{name} reserves the ids {found}. Train it with {flags}.")

    @classmethod
    def train(
        cls,
        texts: Iterable[str],
        vocabulary_size: int,
        *,
        exact_size: bool = True,
        sample_size: int = 1_000_000,
    ) -> "Tokenizer":
        """Learns byte-pair pieces. Characters without a piece are spelled in bytes.

        Args:
            texts: Sentences of all the languages.
            vocabulary_size: The number of pieces, 260 reserved ones included.
            exact_size: Refuse a size that the text cannot fill; otherwise settle for less.
            sample_size: Learn from at most so many sentences, drawn evenly and repeatably.
        """
        check_at_least(1, vocabulary_size=vocabulary_size, sample_size=sample_size)
        sample = _sample(texts, sample_size)
        if not sample:
            raise InputError(
                f"The text has no line of 1 to {_LONGEST_TRAINING_LINE} bytes to learn pieces from."
            )
        model = io.BytesIO()
        with tempfile.TemporaryDirectory() as folder:
            rules = Path(folder, "rules.tsv")
            rules.write_text(rules_tsv())
            try:
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=(text.decode() for text in sample),
                    model_writer=model,
                    model_type="bpe",
                    vocab_size=vocabulary_size,
                    hard_vocab_limit=exact_size,
                    byte_fallback=True,
                    character_coverage=0.99999,
                    normalization_rule_tsv=str(rules),
                    minloglevel=2,
                    **_RESERVED_IDS,
                )
            except (RuntimeError, ValueError) as error:
                raise InputError(_explain(str(error), vocabulary_size)) from None
        return cls(_without_rules_path(model.getvalue()))

    @property
    def vocabulary_size(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, without start or end token."""
        if isinstance(texts, str):
            raise InputError("`texts` must be a list of strings, but is one string.")
        # A user's model may have pieces for some white space, which is still no text.
        return self._processor.encode([text if text.strip() else "" for text in texts])

    def decode(self, token_ids: Iterable[Iterable[int]]) -> list[str]:
        """The text of each row of ids, up to its first end token."""
        rows = ([*map(int, row), END_ID] for row in token_ids)
        return [self._processor.decode(row[: row.index(END_ID)]) for row in rows]

    def pieces(self, token_ids: Iterable[int]) -> list[str]:
        """Each id's piece, in which `▁` stands for a space."""
        return [self._processor.id_to_piece(int(token_id)) for token_id in token_ids]

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self.model_proto)

    def _encode_start(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        """`encode`, but of a huge text only as much as it takes to pass `limit` tokens."""
        return self.encode([text[: limit * MAX_CHARACTERS_PER_TOKEN] for text in texts])

    def _readable_pieces(self, token_ids: Iterable[int]) -> list[str]:
        """`pieces`, with a byte that is a printable character shown as that character."""
        characters = {f"<0x{byte:02X}>": chr(byte) for byte in range(0x21, 0x7F)}
        return [characters.get(piece, piece) for piece in self.pieces(token_ids)]

    def _control_byte_ids(self) -> list[int]:
        """The byte pieces that would put a line break, a tab or the like into a translation."""
        ids = (self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in (*range(0x21), 0x7F))
        return [token_id for token_id in ids if token_id != UNKNOWN_ID]


def _sample(texts: Iterable[str], size: int) -> list[bytes]:
    """A reservoir sample of the lines that are neither blank nor overlong."""
    sample: list[bytes] = []
    chance = random.Random(0)
    lines = (text.encode() for text in texts if text.strip())
    for seen, line in enumerate(line for line in lines if len(line) <= _LONGEST_TRAINING_LINE):
        if seen < size:
            sample.append(line)
        elif (slot := int(chance.random() * (seen + 1))) < size:
            sample[slot] = line
    return sample


def _without_rules_path(model_proto: bytes) -> bytes:
    """The trainer records its temporary file's name, which would make equal models differ."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(model_proto)
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return model.SerializeToString()


def _explain(message: str, size: int) -> str:
    if most := re.search(r"<= (\d+)", message.partition("too high")[2]):
        return f"A vocabulary size of {size} is too large for this corpus: at most {most[1]} fit."
    if least := re.search(r"\d+ vs (\d+)", message):
        return (
            f"A vocabulary size of {size} is too small: the bytes and characters of this corpus "
            f"need at least {least[1]}."
        )
    return f"SentencePiece could not learn a vocabulary of size {size}: {message}"
