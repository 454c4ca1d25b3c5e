"""Batches by token budget. Each is a function of the corpus, the seed and the step alone."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from keras_transformer.backend.hardware import shard_count
from keras_transformer.data.encoded_corpus import EncodedCorpus, Mixture
from keras_transformer.data.preprocessor import Batch, Preprocessor
from keras_transformer.data.shapes import bucket_length, cut_by_budget, shared_shapes
from keras_transformer.errors import InputError
from keras_transformer.tokenizers.vocabulary import Vocabulary

_ROWS_AT_ONCE = 1000


class ComparingPreprocessor(Preprocessor):
    """For a loss that compares a batch's rows, which must therefore meet at random, not by length.

    A batch has at most `batch_size` rows or, without that, as many as `batch_tokens` holds at their
    mean width. Given a shape, `batch` chooses among a few of its own, whose rows are a multiple of
    that shape's.
    """

    def __init__(self, tokenizer: Vocabulary, max_length: int, batch_size: int | None) -> None:
        super().__init__(tokenizer, max_length)
        self.batch_size = batch_size


class TokenBatches:
    """An endless series of batches, in which each epoch holds each row once.

    Rows are sorted by length with ties in random order, so every epoch is cut at the same places
    into the same number of batches, but with other members and in another order. The rows of a
    `ComparingPreprocessor` are only shuffled.

    Args:
        corpus: The rows.
        batch_tokens: The most tokens of a batch, once it is padded to its widest row.
        seed: Fixes the order.
        fixed_shapes: Pad each batch further, to one of a few shapes. It keeps the same rows.
        by_buckets: Let the budget count padding up to `bucket_length`, as runs of format 1 did.
        parts: The micro-batches of a step. On JAX, each must divide among the devices.
        balances_classes: The targets are ids of classes, and get sample weights with which each
            class has the same part in an epoch's loss. Their mean is 1.
    """

    def __init__(
        self,
        corpus: EncodedCorpus | Mixture,
        batch_tokens: int,
        seed: int,
        fixed_shapes: bool = False,
        *,
        by_buckets: bool = False,
        parts: int = 1,
        balances_classes: bool = False,
    ) -> None:
        self._corpus, self._seed = corpus, seed
        longest = corpus.preprocessor.widths(corpus.lengths).astype(np.int64)
        limit = int(longest.max())
        shards = shard_count() * parts if shard_count() > 1 else 1
        self._order: tuple[int, np.ndarray, np.ndarray] | None = None
        self._class_weights = self._balancing_weights() if balances_classes else None
        if isinstance(corpus.preprocessor, ComparingPreprocessor):
            size = corpus.preprocessor.batch_size or max(int(batch_tokens / longest.mean()), 2)
            count = -(-len(corpus) // size)  # They are equally full, so that none is nearly empty.
            self._sort_keys = np.zeros_like(longest)
            self._cuts = [len(corpus) * batch // count for batch in range(count + 1)]
            self._shapes = [(shards, limit) if fixed_shapes else None] * count
            return
        if limit > batch_tokens:
            raise InputError(f"`batch_tokens` is {batch_tokens}, but a row has {limit} tokens.")
        # Rows of one width are ordered by how much longer their last column is than their first.
        # Turning round at each width puts similar rows on both sides of the seam.
        excess = np.clip(corpus.lengths[:, -1] - corpus.lengths[:, 0], 1 - limit, limit - 1)
        self._sort_keys = longest * 2 * limit + np.where(longest % 2, 1, -1) * excess
        widths = np.sort(longest)
        if by_buckets:
            buckets = [min(bucket_length(length), batch_tokens) for length in range(limit + 1)]
            widths = np.array(buckets)[widths]
        self._cuts = cut_by_budget(widths, batch_tokens)
        sizes = [(b - a, int(widths[b - 1])) for a, b in itertools.pairwise(self._cuts)]
        if by_buckets:
            sizes = [(batch_tokens // width, width) for _, width in sizes]
        elif fixed_shapes:
            sizes = shared_shapes(sizes, batch_tokens)
        self._shapes = [
            (rows + -rows % shards, width) if fixed_shapes or by_buckets else None
            for rows, width in sizes
        ]

    @property
    def steps_per_epoch(self) -> int:
        return len(self._cuts) - 1

    def at(self, step: int) -> Batch:
        """The batch of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        order, turns = self._order_of(epoch)
        batch = turns[position]
        members = order[self._cuts[batch] : self._cuts[batch + 1]]
        rows = [self._corpus[index] for index in members]
        preprocessor = self._corpus.preprocessor
        arrays = preprocessor.batch_of_step(rows, self._shapes[batch], self._seed, step)
        if self._class_weights is None:
            return arrays
        inputs, targets, *_ = arrays
        weights = self._class_weights[targets] * (targets >= 0)
        weights[len(rows) :] = 0  # These rows only fill the shape up.
        return inputs, targets, weights

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        return (self.at(step) for step in range(start, stop))

    def _balancing_weights(self) -> np.ndarray:
        """(classes,) the mean count of a class over each one's own. A negative id is no class."""
        corpus, counts = self._corpus, collections.Counter[int]()
        for start in range(0, len(corpus), _ROWS_AT_ONCE):
            rows = [corpus[index] for index in range(len(corpus))[start : start + _ROWS_AT_ONCE]]
            targets = corpus.preprocessor.batch(rows, None)[1]
            counts.update(targets[targets >= 0].tolist())
        weights = np.zeros(max(counts) + 1, "float32")
        weights[list(counts)] = counts.total() / (len(counts) * np.array(list(counts.values())))
        return weights

    def _order_of(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows, and of the batches that are cut from it."""
        known = self._order
        if known is None or known[0] != epoch:
            # RandomState's stream is frozen, so a run resumes exactly under any NumPy.
            chance = np.random.RandomState([self._seed, epoch])
            shuffled = chance.permutation(len(self._corpus))
            order = shuffled[np.argsort(self._sort_keys[shuffled], kind="stable")]
            known = self._order = (epoch, order, chance.permutation(self.steps_per_epoch))
        return known[1:]
