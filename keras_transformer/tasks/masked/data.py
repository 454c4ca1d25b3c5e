"""Plain text, as an encoder learns from it: in windows, with some tokens hidden."""

import functools
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.masked_tokens import NOT_HIDDEN, hidden_count, mask_tokens
from keras_transformer.data.preprocessor import Batch, Numbers, Preprocessor, Row, padded
from keras_transformer.data.shapes import BatchShape
from keras_transformer.errors import InputError
from keras_transformer.tasks.generate.data import Passage
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer, content_of, room_in
from keras_transformer.tokenizers.vocabulary import Vocabulary

_STRETCH = 1000  # In characters. The text that a run holds out depends on it, so it is frozen.
_END_OF_WORD = re.compile(r"(?<=\w)\s")  # No token reaches across it.
_MASKING = 1  # It sets these draws apart from those that order the rows.


class Stretch(NamedTuple):
    """A short document, or a part of a longer one that is small enough to be held out."""

    text: str
    is_first: bool


class MaskedRow(NamedTuple):
    ids: Numbers  # With some hidden
    places: Numbers  # Of those
    targets: Numbers  # What stood there


class MaskedPreprocessor(Preprocessor):
    """A row is one window of a document, between the special tokens of its model.

    A document is cut into as few windows as will hold it, all about equally long.
    """

    columns, unit, examples_at_once = 1, "window", 1000
    identity = ("masked",)
    tokenizer: JsonTokenizer

    def __init__(self, tokenizer: Vocabulary, max_length: int) -> None:
        super().__init__(tokenizer, max_length)
        self.mask_id, self.special_ids = mask_id_of(tokenizer), special_ids_of(self.tokenizer)
        template = self.tokenizer.templates[0]
        self._room, place = room_in(template, max_length), [a.text for a in template].index(0)
        frame = [slot.token_id for slot in template]
        self._before, self._after = frame[:place], frame[place + 1 :]

    def rows(self, examples: Sequence[Any]) -> list[Row]:
        stretches, documents = list(stretches_of(examples)), list[list[int]]()
        encoded = self.tokenizer.encode([each.text for each in stretches])
        for stretch, ids in zip(stretches, encoded, strict=True):
            if stretch.is_first or not documents:
                documents.append([])
            documents[-1] += ids
        return [(window,) for document in documents for window in self._windows(document)]

    def batch(self, rows: Sequence[Row], shape: BatchShape | None) -> Batch:
        return masked_batch(self.fixed(rows), self.tokenizer.special_ids.pad, shape)

    def batch_of_step(
        self, rows: Sequence[Row], shape: BatchShape | None, seed: int, step: int
    ) -> Batch:
        hidden = self._hidden([ids for (ids,) in rows], (seed, step, _MASKING))
        return masked_batch(hidden, self.tokenizer.special_ids.pad, shape)

    def fixed(self, rows: Iterable[Row]) -> list[MaskedRow]:
        """For a score: what is hidden in a row depends on nothing but that row."""
        matrices = (np.array([ids], "<i4") for (ids,) in rows)
        return [self._hidden(each, zlib.crc32(each.tobytes()))[0] for each in matrices]

    def _hidden(self, rows: Any, seed: int | Sequence[int]) -> list[MaskedRow]:
        inputs, targets = mask_tokens(
            padded(rows, self.mask_id),  # Any special token would serve as padding.
            mask_id=self.mask_id,
            special_ids=self.special_ids,
            vocabulary_size=self.tokenizer.vocabulary_size,
            seed=seed,
        )
        return [
            MaskedRow(ids[: len(row)], np.flatnonzero(wanted >= 0), wanted[wanted >= 0])
            for row, ids, wanted in zip(rows, inputs, targets, strict=True)
        ]

    def _windows(self, ids: list[int]) -> Iterator[list[int]]:
        """One with nothing to guess is empty, so that it is skipped and counted."""
        count = max(-(-len(ids) // self._room), 1)
        for start, stop in itertools.pairwise(len(ids) * n // count for n in range(count + 1)):
            own = ids[start:stop]
            yield [] if self.special_ids.issuperset(own) else [*self._before, *own, *self._after]


def masked_batch(rows: Sequence[MaskedRow], pad_id: int, shape: BatchShape | None) -> Batch:
    """The inputs of a `MaskedLanguageModel` with their `mask_positions`, and its targets."""
    ids, places, targets = zip(*rows, strict=True)
    guesses = shape and (shape[0], int(hidden_count(shape[1])))
    inputs = {
        "token_ids": padded(ids, pad_id, shape),
        "padding_mask": padded([[1] * len(row) for row in ids], 0, shape).astype(bool),
        "mask_positions": padded(places, 0, guesses),
    }
    return inputs, padded(targets, NOT_HIDDEN, guesses)


def mask_id_of(tokenizer: Vocabulary) -> int:
    if isinstance(tokenizer, JsonTokenizer):
        name = content_of(tokenizer.config.get("mask_token"))
        if name and (found := tokenizer.library.token_to_id(name)) is not None:
            return found
    raise InputError(
        "The model's tokenizer has no mask token, such as [MASK], so it cannot hide any. Start "
        "from a checkpoint whose tokenizer_config.json names a mask_token."
    )


def special_ids_of(tokenizer: JsonTokenizer) -> frozenset[int]:
    """Those that are never hidden. The unknown token is one, as there is nothing to guess."""
    added = tokenizer.library.get_added_tokens_decoder()
    frame = [slot.token_id for slot in tokenizer.templates[0] if slot.text is None]
    controls = [number for number, token in added.items() if token.special]
    return frozenset([*controls, *frame, *tokenizer.special_ids, mask_id_of(tokenizer)])


def stretches_of(examples: Iterable[Any]) -> Iterator[Stretch]:
    """Of strings, each of which is a document, or of the passages of a `Corpus`."""
    for example in examples:
        if not isinstance(example, str | Passage | Stretch):
            raise InputError(
                f"Masked tokens are learned from plain texts, but an example is {example!r:.100}. "
                "Of a table, choose the one column of texts with `columns`."
            )
        whole = Stretch(example, True) if isinstance(example, str) else example
        text, start = whole.text, 0
        while len(text) - start > 2 * _STRETCH:
            found = _END_OF_WORD.search(text, start + _STRETCH, start + 2 * _STRETCH)
            stop = found.start() if found else start + _STRETCH
            yield Stretch(text[start:stop], whole.is_first and not start)
            start = stop
        yield Stretch(text[start:], whole.is_first and not start)


def in_stretches(corpus: BaseCorpus) -> BaseCorpus:
    return BaseCorpus(corpus.name, functools.partial(stretches_of, corpus), corpus.identity)
