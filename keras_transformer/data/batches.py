"""Batches by token budget. Each is a function of the corpus, the seed and the step alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_transformer.data.encoded_pairs import EncodedPairs
from keras_transformer.data.mixture import Mixture
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.special_ids import SpecialIds

Batch = tuple[dict[str, np.ndarray], np.ndarray]


def bucket_length(length: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, 128, ...: few shapes for XLA to compile."""
    step = max(8, 1 << max((length - 1).bit_length() - 2, 0))
    return -(-length // step) * step


def padded(
    rows: Sequence[Sequence[int] | np.ndarray],
    ids: SpecialIds,
    shape: tuple[int, int] | None = None,
) -> np.ndarray:
    """Rows of ids, each followed by the end token and then padding."""
    shape = shape or (len(rows), max(map(len, rows)) + 1)
    result = np.full(shape, ids.pad, np.int32)
    for index, row in enumerate(rows):
        result[index, : len(row)] = row
        result[index, len(row)] = ids.end
    return result


def teacher_forcing(sources: np.ndarray, targets: np.ndarray, ids: SpecialIds) -> Batch:
    """Keras's (x, y) for `padded` ids: the decoder reads the target one token late."""
    late = np.insert(targets[:, :-1], 0, ids.start, axis=1)
    late[targets == ids.pad] = ids.pad
    return {"encoder_token_ids": sources, "decoder_token_ids": late}, targets


class TokenBatches:
    """An endless series of batches, in which each epoch holds each pair once.

    Pairs are sorted by length with ties in random order, so every epoch is cut at the same places
    into the same number of batches, but with other members and in another order.

    Args:
        pairs: The corpus.
        batch_tokens: The most tokens on either side of a batch, padding included.
        seed: Fixes the order.
        fixed_shapes: Pad each batch to one of a few shapes.
    """

    def __init__(
        self,
        pairs: EncodedPairs | Mixture,
        batch_tokens: int,
        seed: int,
        fixed_shapes: bool = False,
    ) -> None:
        self._pairs, self._batch_tokens = pairs, batch_tokens
        self._seed, self._fixed_shapes = seed, fixed_shapes
        source, target = pairs.lengths.T
        longest = np.maximum(source, target).astype(np.int64) + 1
        limit = int(longest.max())
        if limit > batch_tokens:
            raise InputError(f"`batch_tokens` is {batch_tokens}, but a pair has {limit} tokens.")
        # Turning round at each length puts similar pairs on both sides of the seam.
        self._sort_keys = longest * 2 * limit + np.where(longest % 2, 1, -1) * (target - source)
        widths = np.array([self._width(length) for length in range(limit + 1)])
        self._cuts = cut_by_budget(widths[np.sort(longest)], batch_tokens)
        self._plan: tuple[int, np.ndarray, np.ndarray] | None = None

    @property
    def steps_per_epoch(self) -> int:
        return len(self._cuts) - 1

    def members(self, step: int) -> np.ndarray:
        """The indices of the pairs in the batch of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        plan = self._plan
        if plan is None or plan[0] != epoch:
            # RandomState's stream is frozen, so a run resumes exactly under any NumPy.
            chance = np.random.RandomState([self._seed, epoch])
            shuffled = chance.permutation(len(self._pairs))
            order = shuffled[np.argsort(self._sort_keys[shuffled], kind="stable")]
            plan = self._plan = (epoch, order, chance.permutation(self.steps_per_epoch))
        batch = plan[2][position]
        return plan[1][self._cuts[batch] : self._cuts[batch + 1]]

    def at(self, step: int) -> Batch:
        members = self.members(step)
        sources, targets = zip(*(self._pairs[index] for index in members), strict=True)
        shape = None
        if self._fixed_shapes:
            width = self._width(int(self._pairs.lengths[members].max()) + 1)
            shape = (self._batch_tokens // width, width)
        ids = self._pairs.special_ids
        return teacher_forcing(padded(sources, ids, shape), padded(targets, ids, shape), ids)

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        return (self.at(step) for step in range(start, stop))

    def _width(self, length: int) -> int:
        return min(bucket_length(length), self._batch_tokens) if self._fixed_shapes else length


def cut_by_budget(widths: np.ndarray, budget: int) -> list[int]:
    """Cuts ascending widths into runs whose count times last width fits, or into single rows."""
    cuts = [0]
    while (start := cuts[-1]) < len(widths):
        candidates = widths[start : start + budget // widths[start]]
        fitting = candidates * np.arange(1, len(candidates) + 1) <= budget
        cuts.append(start + max(int(fitting.sum()), 1))
    return cuts
