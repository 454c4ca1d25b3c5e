"""How a task's examples become rows of whole numbers, and rows become a batch."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_transformer.data.shapes import BatchShape
from keras_transformer.tokenizers.vocabulary import Vocabulary

Example = tuple[Any, ...]  # A line of a corpus, such as (source, target) or (text, label)
Numbers = Sequence[int] | np.ndarray
Row = Sequence[Numbers]  # Its columns, such as (source ids, target ids) or (ids, [label])
Batch = tuple[Any, ...]  # Keras's (x, y), or (x, y, sample weights)


class Preprocessor(abc.ABC):
    """All that the token cache, the batches and `dataset` know of a task.

    A row is skipped and counted if a column of it is empty, or it is wider than `max_length`.
    """

    columns: int
    unit = "example"  # What messages call a row
    examples_at_once = 10_000  # In a call of `rows`
    # Whatever else changes the rows, such as the labels. The token cache is keyed by it.
    identity: tuple[Any, ...] = ()

    def __init__(self, tokenizer: Vocabulary, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.dtype = "<u2" if tokenizer.vocabulary_size <= 2**16 else "<i4"

    @abc.abstractmethod
    def rows(self, examples: Sequence[Example]) -> list[Row]:
        """There may be more rows than examples, as with windows, or fewer, as with packing."""

    def warn_of_doubts(self) -> None:  # noqa: B027
        """`dataset` calls it once it has all rows. `train` has its trainer for that."""

    def widths(self, lengths: np.ndarray) -> np.ndarray:
        """(rows,) tokens that each row takes in a batch, from the (rows, columns) lengths."""
        return lengths[:, 0]

    @abc.abstractmethod
    def batch(self, rows: Sequence[Row], shape: BatchShape | None) -> Batch:
        """With a `shape`, it is filled up with rows that must add nothing to the loss."""

    def batch_of_step(
        self, rows: Sequence[Row], shape: BatchShape | None, seed: int, step: int
    ) -> Batch:
        """`batch`, for a task that draws anew at each step, as masking does."""
        return self.batch(rows, shape)


def padded(rows: Sequence[Numbers], value: int, shape: BatchShape | None = None) -> np.ndarray:
    """An int32 matrix, as small as will hold the rows unless a `shape` is given."""
    matrix = np.full(shape or (len(rows), max(map(len, rows))), value, np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix
