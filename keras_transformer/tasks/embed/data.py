"""Pairs of texts as an embedding model learns from them: each distinct text once, and packed."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.data.batches import ComparingPreprocessor
from keras_transformer.data.labels import looks_like_number, score_of
from keras_transformer.data.preprocessor import Batch, Example, Row
from keras_transformer.data.shapes import BatchShape, bucket_length
from keras_transformer.errors import InputError, check_at_least
from keras_transformer.tasks.embed.embedder import (
    Embedder,
    prompt_of,
    retrieval_prompts,
    unpooled_tokens,
)
from keras_transformer.tasks.embed.files import has_score, is_whole, plain
from keras_transformer.tasks.texts import strings

_USUAL_BATCH_SIZE = 32
# Wider rows would waste less at their ends, but more on attention between different texts.
_USUAL_WIDTH, _TEXTS_A_ROW = 48, 8
_QUERY, _DOCUMENT, _EITHER = range(3)  # The roles of a text, each with its prompt
_SKIPPED: Row = ([], [], [], [])


class _Text(NamedTuple):
    """All that a text's vector depends on."""

    ids: tuple[int, ...]
    segments: tuple[int, ...]
    unpooled: int


class EmbedderPreprocessor(ComparingPreprocessor):
    """A row is its texts' ids, their segments, four facts of each text, and the bits of a score.

    The facts are its length, its role, and two numbers that tell it from other texts whatever its
    prompt. `optimization/pair_objective.py` describes a batch. A long text is cut, not skipped.
    """

    columns, unit = 4, "pair"

    def __init__(self, embedder: Embedder, max_length: int, batch_size: int | None) -> None:
        super().__init__(embedder.tokenizer, min(max_length, embedder.max_length), batch_size)
        self._prompts = [prompt_of(embedder, a) for a in (*retrieval_prompts(embedder), None)]
        self._unpooled = [unpooled_tokens(embedder, prompt) for prompt in self._prompts]
        self.identity, self.dtype = ("embed", *self._prompts), "<i4"
        # Approximate attention cannot keep the texts of a row apart.
        self._texts_a_row = 1 if embedder.model.encoder.attention_method else _TEXTS_A_ROW
        self._kinds: set[bool] = set()

    def rows(self, examples: Sequence[Example]) -> list[Row]:
        _check_forms(examples)
        self._kinds.update(has_score(each) for each in examples if is_whole(each))
        check_one_kind(self._kinds)
        members = [_roles_and_texts(each) if is_whole(each) else [] for each in examples]
        prompted = [self._prompts[role] + text for role, text in itertools.chain(*members)]
        tokens = iter(self.tokenizer.tokenize(prompted, max_length=self.max_length))
        rows: list[Row] = []
        for example, texts in zip(examples, members, strict=True):
            ids, segments, facts = list[int](), list[int](), list[int]()
            for (role, text), found in zip(texts, tokens, strict=False):
                ids += found.ids
                segments += found.segments
                facts += [len(found.ids), role, *_key(text)]
            if not texts or 0 in facts[::4]:
                rows.append(_SKIPPED)
            else:
                score = np.array([score_of(example[2]) if has_score(example) else 0], "float32")
                rows.append((ids, segments, facts, score.view("int32").tolist()))
        return rows

    def widths(self, lengths: np.ndarray) -> np.ndarray:
        """The mean length of each row's texts."""
        return -(-lengths[:, 0] // np.maximum(lengths[:, 2] // 4, 1))

    def batch(self, rows: Sequence[Row], shape: BatchShape | None) -> Batch:
        numbers, keys, members = dict[_Text, int](), dict[int, tuple[int, ...]](), []
        for ids, segments, facts, _ in ([np.asarray(a).tolist() for a in row] for row in rows):
            own, end = [], 0
            for length, role, *key in np.reshape(facts, (-1, 4)).tolist():
                span, end = slice(end, end + length), end + length
                text = _Text(tuple(ids[span]), tuple(segments[span]), self._unpooled[role])
                own.append(numbers.setdefault(text, len(numbers)))
                keys.setdefault(own[-1], tuple(key))
            members.append(own)

        inputs, places = self._packed(list(numbers), shape)
        count = len(inputs["token_ids"])
        table = {"pairs": places[np.array([own[:2] for own in members])]}
        table["is_pair"] = np.ones(len(rows), bool)
        if rows[0][2][1] == _EITHER:
            table["scores"] = np.array([row[3][0] for row in rows], "int32").view("float32")
        else:
            table["negatives"] = np.zeros((len(rows), count * self._texts_a_row), bool)
            table["negatives"][:, places] = _negatives(members, list(keys.values()))
        targets = {name: _spread(values, count) for name, values in table.items()}
        return inputs, targets | {"rows": np.arange(1, count + 1, dtype="int32")}

    def _packed(
        self, texts: list[_Text], shape: BatchShape | None
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The model's inputs, and where among its (rows * texts a row) vectors each text's is."""
        lengths, most = [len(text.ids) for text in texts], self._texts_a_row
        room = max(*lengths, _USUAL_WIDTH)
        room = min(bucket_length(room) if shape else room, self.max_length)
        rows = _first_fit(lengths, room, most)
        size = len(rows), max(sum(lengths[number] for number in row) for row in rows)
        if shape:  # In steps of up to a quarter, so that XLA meets few shapes.
            count = len(rows) + -len(rows) % max(1 << len(rows).bit_length() >> 3, 4)
            size = count + -count % shape[0], room
        inputs = {name: np.zeros(size, "int32") for name in ("segment_ids", "position_ids")}
        inputs["token_ids"] = np.full(size, self.tokenizer.special_ids.pad, "int32")
        inputs["padding_mask"] = np.zeros(size, bool)
        inputs["pooling_mask"] = np.zeros((size[0], most, size[1]), bool)
        places = np.zeros(len(texts), "int32")
        for row, numbers in enumerate(rows):
            end = 0
            for slot, number in enumerate(numbers):
                (ids, segments, unpooled), start, end = texts[number], end, end + lengths[number]
                inputs["token_ids"][row, start:end] = ids
                inputs["segment_ids"][row, start:end] = segments
                inputs["position_ids"][row, start:end] = range(len(ids))
                inputs["padding_mask"][row, start:end] = True
                inputs["pooling_mask"][row, slot, start + unpooled : end] = True
                places[number] = row * most + slot
        if most == 1:
            del inputs["position_ids"]
        return inputs, places


def batch_size_of(batch_size: int | None, batch_tokens: int | None) -> int | None:
    """None if the tokens decide."""
    check_at_least(2, batch_size=batch_size)
    if batch_size and batch_tokens:
        raise InputError("Give `batch_size` or `batch_tokens`, not both.")
    return None if batch_tokens else batch_size or _USUAL_BATCH_SIZE


def check_one_kind(have_scores: set[bool]) -> None:
    if len(have_scores) > 1:
        raise InputError("Some pairs have a score and others have none. All must be of one kind.")


def _check_forms(examples: Sequence[Any]) -> None:
    for each in examples:
        is_row = isinstance(each, tuple | list) and len(each) > 1
        is_row = is_row and not isinstance(each[-1], tuple | list)  # Negatives are not nested.
        if not (is_row and all(isinstance(a, str) for a in each[: 2 if has_score(each) else None])):
            raise InputError(
                "`examples` must be (anchor, positive), with any negatives after those, or "
                f"(text, text, score), but one is {each!r:.120}."
            )
    thirds = [each[2] for each in examples if len(each) == 3 and isinstance(each[2], str)]
    if len(thirds) == len(examples) and all(map(looks_like_number, thirds)):
        raise InputError(
            f"The third items of `examples` are strings such as {thirds[0]!r:.60}. A score must be "
            "a number, and a negative a text."
        )


def _roles_and_texts(example: Example) -> list[tuple[int, str]]:
    if has_score(example):
        return [(_EITHER, text) for text in strings("examples", example[:2])]
    anchor, *others = strings("examples", example)
    return [(_QUERY, anchor), *((_DOCUMENT, text) for text in others if text.strip())]


def _key(text: str) -> list[int]:
    return np.frombuffer(hashlib.sha256(plain(text).encode()).digest()[:8], "<i4").tolist()


def _negatives(members: list[list[int]], keys: list[tuple[int, ...]]) -> np.ndarray:
    """(pairs, texts): each positive and negative, but for the anchor and all that match it.

    Args:
        members: Each row's texts, by number: its anchor, its positive and its negatives.
        keys: Each text's. Those that differ only in their prompt have the same.
    """
    same = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    anchors, positives = same[np.array([own[:2] for own in members])].T
    matches = np.eye(len(keys), dtype=bool)
    matches[anchors, positives] = matches[positives, anchors] = True
    is_candidate = np.zeros(len(keys), bool)
    is_candidate[[number for own in members for number in own[1:]]] = True
    return is_candidate & ~matches[anchors][:, same]


def _first_fit(lengths: list[int], room: int, most: int) -> list[list[int]]:
    """The texts of each row. From the longest down, each goes into the first row that has room."""
    rows: list[list[int]] = [[] for _ in lengths]
    left = np.full(len(lengths), room)
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        row = int(np.argmax(left >= lengths[number]))
        rows[row].append(number)
        left[row] = left[row] - lengths[number] if len(rows[row]) < most else 0
    return [row for row in rows if row]


def _spread(values: np.ndarray, rows: int) -> np.ndarray:
    """(rows, n, ...), filled up with zeros, so that it is shared out along with the texts."""
    padded = np.pad(values, [(0, -len(values) % rows)] + [(0, 0)] * (values.ndim - 1))
    return padded.reshape(rows, -1, *values.shape[1:])
