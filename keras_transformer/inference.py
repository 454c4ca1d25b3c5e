"""Running a model over many rows of ids: batched by length, in compiled functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import BACKEND, Tensor, xla_function
from keras_transformer.data.batches import bucket_length, cut_by_budget, padded, teacher_forcing
from keras_transformer.hardware import MOST_LANES, core_count, has_gpu, lane_count
from keras_transformer.optimization.loss import smoothed_cross_entropy
from keras_transformer.token_ids import PAD_ID
from keras_transformer.transformer import Transformer

Rows = Sequence[Sequence[int]]

# The source tokens of a batch, times its beams.
SEARCH_BUDGET = 4096
_SCORING_BUDGET = 2048


class Runner:
    """Searches and scores with a model's current weights."""

    def __init__(self, model: Transformer, suppressed_token_ids: Sequence[int]) -> None:
        self._model, self._suppressed = model, suppressed_token_ids
        self._fixed_shapes = BACKEND == "jax" or (model.use_xla and has_gpu())
        self._searches: dict[tuple[int, float], Callable[..., Any]] = {}
        self._score = self._compiled(self._log_probabilities, 3)

    def search(
        self, sources: Rows, num_beams: int, length_penalty: float
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each row's index, (beams, length) ids and (beams,) scores, in no fixed order."""
        key = (num_beams, length_penalty)
        if key not in self._searches:
            search = functools.partial(
                self._model.search,
                num_beams=num_beams,
                length_penalty=length_penalty,
                suppressed_token_ids=self._suppressed,
                fixed_shapes=self._fixed_shapes,
            )
            self._searches[key] = self._compiled(lambda ids: search(ids), 1)

        def search_batch(indices: np.ndarray, shape: tuple[int, int]) -> Iterator[Any]:
            token_ids, scores = self._searches[key](padded([sources[i] for i in indices], shape))
            return zip(indices, token_ids, scores, strict=False)  # Drops rows of padding

        lengths = [len(row) for row in sources]
        for found in self._map_batches(search_batch, lengths, SEARCH_BUDGET // num_beams):
            yield from found

    def log_probabilities(self, sources: Rows, targets: Rows) -> np.ndarray:
        """log p(target and end token | source) for each pair."""
        totals = np.zeros(len(sources))
        lengths = [max(map(len, pair)) for pair in zip(sources, targets, strict=True)]

        def score_batch(indices: np.ndarray, shape: tuple[int, int]) -> None:
            sides = (padded([side[i] for i in indices], shape) for side in (sources, targets))
            inputs, labels = teacher_forcing(*sides)
            totals[indices] = self._score(*inputs.values(), labels)[: len(indices)]

        self._map_batches(score_batch, lengths, _SCORING_BUDGET)
        return totals

    def _log_probabilities(self, source_ids: Tensor, late_ids: Tensor, labels: Tensor) -> Tensor:
        logits = self._model({"encoder_token_ids": source_ids, "decoder_token_ids": late_ids})
        losses = smoothed_cross_entropy(logits, labels, smoothing=0.0)
        return -ops.sum(ops.where(ops.equal(labels, PAD_ID), 0.0, losses), axis=1)

    def _map_batches(self, work: Callable[..., Any], lengths: list[int], budget: int) -> list[Any]:
        """`work(indices, shape)` for each batch. In TensorFlow on a CPU, each core takes one."""
        rows_a_lane = -(-len(lengths) // lane_count())
        if rows_a_lane < len(lengths):
            budget = min(budget, rows_a_lane * (max(lengths) + 1))
        batches = list(self._batches(lengths, budget))[::-1]  # The slowest must not start last.
        if len(batches) < 2 or BACKEND != "tensorflow" or has_gpu():
            return [work(*batch) for batch in batches]
        with ThreadPoolExecutor(min(core_count(), MOST_LANES)) as pool:
            return list(pool.map(lambda batch: work(*batch), batches))

    def _batches(
        self, lengths: list[int], budget: int
    ) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
        order = np.argsort(lengths, kind="stable")
        widths = np.array(lengths, np.int64)[order] + 1
        if self._fixed_shapes:
            limit = self._model.max_length if self._model.positions == "learned" else np.inf
            widths = np.array([min(bucket_length(int(width)), limit) for width in widths], np.int64)
        cuts = cut_by_budget(widths, budget)
        for start, stop in zip(cuts, cuts[1:], strict=False):
            rows = 1 << (stop - start - 1).bit_length() if self._fixed_shapes else stop - start
            yield order[start:stop], (rows, int(widths[stop - 1]))

    def _compiled(self, function: Callable[..., Any], arguments: int) -> Callable[..., Any]:
        """A fast form of a function of id matrices, from NumPy to NumPy."""
        if BACKEND == "jax":
            function = _with_current_weights(self._model, function)
        elif self._fixed_shapes:
            function = xla_function(function)
        elif BACKEND == "tensorflow":
            import tensorflow as tf

            signature = [tf.TensorSpec([None, None], tf.int32)] * arguments
            function = tf.function(function, input_signature=signature, autograph=False)
        return lambda *arrays: keras.tree.map_structure(ops.convert_to_numpy, function(*arrays))


def _with_current_weights(model: Transformer, function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX would otherwise compile the weights of the first call in as constants."""

    @xla_function
    def pure(values: list[Tensor], *arrays: Tensor) -> Any:
        with keras.StatelessScope(state_mapping=list(zip(model.weights, values, strict=True))):
            return function(*arrays)

    return lambda *arrays: pure([weight.value for weight in model.weights], *arrays)
