"""Some rows that take their steps together: the driver of `decoding_step` in Python."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_transformer.backend.basics import GROWING_AXIS, Tensor
from keras_transformer.decoding import drafts
from keras_transformer.decoding.config import NO_TOKEN
from keras_transformer.decoding.loop import Driver, State, decoding_step
from keras_transformer.decoding.step import SearchResult, without_nan
from keras_transformer.tasks.generate.caches import FlatCache
from keras_transformer.tasks.generate.completion import Completion
from keras_transformer.tasks.generate.programs import StepPrograms


class Batch:
    """The rows may be at any point of their outputs, and the cache has any start of their texts.

    A row's state follows from its prompt, its seed and its tokens so far. So it can move to
    another batch, and nothing in its output tells.
    """

    def __init__(
        self, programs: StepPrograms, rows: Sequence[Completion], cache: FlatCache
    ) -> None:
        self.rows, self._programs = rows, programs
        texts = [row.prompt + row.token_ids for row in rows]
        known = ops.convert_to_numpy(cache.count)[:, 0]
        self._unread = _right_aligned([text[n:] for text, n in zip(texts, known, strict=True)])
        # After a draft the cache is cut to one slot for each token, so it may have no padding.
        self._drafts = programs.drafts and not cache.shared and cache.slots == known[0]

        token_ids = _right_aligned(texts)
        self._width = width = token_ids.shape[1]
        columns = width + max(row.limit - len(row.token_ids) for row in rows)
        if programs.fixed_shapes:
            columns = cache.seen.shape[GROWING_AXIS]
        state = programs.first_state(
            np.pad(token_ids, [(0, 0), (0, columns - width)], constant_values=NO_TOKEN),
            np.array(width - 1, "int32"),
            np.array([row.limit for row in rows], "int32"),
            np.array([row.seed for row in rows], "uint32").view("int32"),
        )
        counts = ops.convert_to_tensor(np.array([len(row.token_ids) for row in rows], "int32"))
        self._state = state._replace(counts=counts, cache=cache)

    @property
    def cache(self) -> FlatCache:
        """After a step it has all but the last token of each row that goes on."""
        return self._state.cache

    @property
    def running(self) -> list[int]:
        """The numbers of the rows that are not done."""
        return [number for number, row in enumerate(self.rows) if not row.done]

    def step(self) -> None:
        """Gives each row its next token, or with a draft several."""
        programs, first = self._programs, self.rows[0]
        may_draft = self._drafts and drafts.may_have_proposal(first.prompt + first.token_ids)
        driver = Driver(self._read, programs.run, programs.rewind if may_draft else None)
        self._state = state = decoding_step(self._state, driver)
        texts = ops.convert_to_numpy(without_nan(SearchResult(state.token_ids, state.scores))[0])
        start, self._width = self._width, int(ops.convert_to_numpy(state.index)) + 1
        for row, token_ids in zip(self.rows, texts[:, start : self._width].tolist(), strict=True):
            for token_id in token_ids:
                row.add(token_id)
        # A finished row reads only padding, since its last token may have no position left.
        last_ids = [NO_TOKEN if row.done else row.token_ids[-1] for row in self.rows]
        self._unread = np.array(last_ids, "int32")[:, None]

    def _read(self, state: State, draft: Tensor | None) -> tuple[Tensor, FlatCache]:
        """Reads all that the cache lacks, which in the first step may be the prompts."""
        if draft is None:
            return self._programs.read(self._unread, state.cache)
        token_ids = np.append(self._unread, ops.convert_to_numpy(draft))[None]
        return self._programs.read(token_ids, state.cache, 1 + draft.shape[0])


def _right_aligned(texts: Sequence[Sequence[int]]) -> np.ndarray:
    token_ids = np.full((len(texts), max(map(len, texts))), NO_TOKEN, "int32")
    for row, text in zip(token_ids, texts, strict=True):
        row[len(row) - len(text) :] = text
    return token_ids
