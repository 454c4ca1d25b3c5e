"""What the training step of every backend does with a batch."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend.basics import BACKEND, Tensor
from keras_transformer.backend.checks import check_at_most
from keras_transformer.backend.replicas import sum_over_replicas
from keras_transformer.backend.tensors import indices
from keras_transformer.layers.masks import check_shape

_NOT_WHOLE = (
    "The targets must be whole ids. For soft labels, compile with a `loss` of your own, such as "
    "CategoricalCrossentropy(from_logits=True). Targets that are not whole: "
)


class Totals(NamedTuple):
    """What a mean divides by: sums over a whole update, however it is shared out."""

    targets: Tensor  # How many are real
    rows: Tensor  # How many have a real target
    weight: Tensor  # The sample weights of the real targets
    whole: Any = None  # For a loss that compares rows: what it needs of all the others


class WeightedBatch(NamedTuple):
    inputs: Any
    targets: Tensor  # (rows, ...)
    real: Tensor  # (rows,) or (rows, length) floats: 1 where a target counts, and 0 at padding
    weights: Tensor  # The same, times any sample weights

    @classmethod
    def of(cls, inputs: Any, targets: Tensor, real: Tensor, sample_weight: Any) -> "WeightedBatch":
        """The sample weights are by row or by token. NaN in `real` marks an impossible target."""
        weights = real = ops.cast(real, "float32")
        if sample_weight is not None:
            given = ops.cast(ops.convert_to_tensor(sample_weight), "float32")
            if tuple(given.shape[len(real.shape) :]) == (1,):
                given = ops.squeeze(given, -1)
            given = (
                ops.reshape(given, (-1, 1)[: len(real.shape)]) if len(given.shape) < 2 else given
            )
            sizes = dict(zip(("batch", "length"), real.shape, strict=False))
            check_shape("sample_weight", given, sizes, broadcast=tuple(sizes))
            weights = real * given
        return cls(inputs, targets, ops.nan_to_num(real, nan=1.0), weights)

    def real_rows(self) -> Tensor:
        return self.real if len(self.real.shape) == 1 else ops.max(self.real, axis=1, initial=0)

    def totals(self) -> Totals:
        """The sums over this batch and those of the other replicas."""
        own = ops.stack([ops.sum(each) for each in (self.real, self.real_rows(), self.weights)])
        return Totals(*ops.unstack(sum_over_replicas(own), 3))

    def split(self, parts: int) -> "WeightedBatch":
        """Adds a first axis of `parts` equal micro-batches, filled up with rows of padding."""

        def stacked(tensor: Tensor) -> Tensor:
            rows, *rest = ops.shape(tensor)
            padded = ops.pad(tensor, [(0, -rows % parts)] + [(0, 0)] * len(rest))
            if BACKEND == "jax":  # So that each part has rows on each device
                return ops.swapaxes(ops.reshape(padded, (-1, parts, *rest)), 0, 1)
            return ops.reshape(padded, (parts, -(-rows // parts), *rest))

        return keras.tree.map_structure(stacked, self)


class Sums(NamedTuple):
    """What a part of an update logs. Unlike means, these add up over micro-batches and replicas."""

    loss: Tensor  # Its share of the update's loss
    correct: Tensor  # How many real targets it got right


def add_nests(first: Any, second: Any) -> Any:
    return keras.tree.map_structure(lambda left, right: left + right, first, second)


def where_alike(tensor: Tensor, other: Tensor, otherwise: Any) -> Tensor:
    """`tensor` if it has the shape of `other`, or else `otherwise` throughout that shape.

    A graph may know the sizes only when it runs, so this is arithmetic and no branch.
    """
    sizes, wanted = ops.shape(tensor), ops.shape(other)
    are_alike = ops.convert_to_tensor(len(sizes) == len(wanted))
    for pair in zip(sizes, wanted, strict=False):
        are_alike = ops.logical_and(are_alike, ops.equal(*pair))
    flat = ops.pad(ops.reshape(tensor, (-1,)), [(0, 1)])  # So that an empty one can be read too
    places = ops.minimum(indices(math.prod(wanted)), math.prod(sizes))
    return ops.where(are_alike, ops.reshape(ops.take(flat, places), wanted), otherwise)


def counted_ids(targets: Tensor, is_real: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Ids from 0 to count - 1 as int32, and 1 where they count: if real, and not negative.

    Any other real target is an error or, where XLA allows no error, gives NaN in place of that 1.
    """
    ids = ops.cast(targets, "int32")
    is_possible = ids < count
    if keras.backend.is_float_dtype(targets.dtype):
        is_whole = ops.equal(targets, ops.round(targets))
        broken = ops.sum(ops.cast(ops.logical_and(is_real, ops.logical_not(is_whole)), "int32"))
        check_at_most(broken, 0, _NOT_WHOLE)
        is_possible = ops.logical_and(is_possible, is_whole)
    message = f"The model's ids end at {count - 1}, but the targets have "
    check_at_most(ops.max(ops.where(is_real, ids, 0), initial=0), count - 1, message)
    counts = ops.where(is_possible, ops.cast(ids >= 0, "float32"), float("nan"))
    return ops.clip(ids, 0, count - 1), ops.where(is_real, counts, 0.0)
