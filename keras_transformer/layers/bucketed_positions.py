"""T5's positions: a trained attention bias for each range of distances (Raffel et al., 2020)."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.backend.tensors import take_rows
from keras_transformer.layers.base import SequenceLayer, register
from keras_transformer.layers.relative_positions import distances


@register
class BucketedPositions(SequenceLayer):
    """(batch, queries) and (batch, keys) positions give a (batch, heads, queries, keys) bias.

    Unless `causal`, half of the buckets are for keys ahead of the query.
    """

    def __init__(
        self, num_heads: int, num_buckets: int, max_distance: int, causal: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.num_buckets = num_buckets
        self.max_distance = max_distance
        self.causal = causal

    def build(self, query_positions_shape: Shape) -> None:
        self.embeddings = self.add_weight(
            shape=(self.num_buckets, self.num_heads),
            initializer=keras.initializers.RandomNormal(stddev=1.0),
            autocast=False,
            name="embeddings",
        )

    def call(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        reach = self.max_distance
        behind = np.arange(-reach, reach + 1)
        if self.causal:
            buckets = _bucket(np.maximum(behind, 0), self.num_buckets, reach)
        else:
            half = self.num_buckets // 2
            buckets = _bucket(abs(behind), half, reach) + half * (behind < 0)
        # A product, not a look-up, so that the gradient is dense.
        by_distance = ops.matmul(
            np.eye(self.num_buckets, dtype="float32")[buckets], self.embeddings
        )
        rows = ops.clip(distances(query_positions, key_positions), -reach, reach) + reach
        return ops.transpose(take_rows(by_distance, rows), (0, 3, 1, 2))

    def compute_output_shape(self, *shapes: Shape, **named_shapes: Shape) -> Shape:
        return (None, self.num_heads, None, None)


def _bucket(distance: np.ndarray, count: int, max_distance: int) -> np.ndarray:
    """Half of the buckets hold one distance each, and the others grow geometrically.

    It rounds in float32 as T5 does, since some distances lie on the very edge of a bucket.
    """
    exact = count // 2
    ratio = np.maximum(distance, exact).astype("float32") / exact
    share = np.log(ratio) / np.float32(np.log(max_distance / exact))
    far = np.minimum(exact + (share * (count - exact)).astype(int), count - 1)
    return np.where(distance < exact, distance, far)
