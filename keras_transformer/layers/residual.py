"""The "Add & Norm" box of the paper's Figure 1."""

from collections.abc import Callable
from typing import Any, TypeAlias

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import SequenceLayer, register
from keras_transformer.layers.dropout import ReplicaDropout

# From (batch, length, width) to the same, and a by-product: attention weights or a cache.
Sublayer: TypeAlias = Callable[[Tensor], tuple[Tensor, Any]]


@register
class Residual(SequenceLayer):
    """norm(x + dropout(f(x))), or with `normalize_first` x + dropout(f(norm(x)))."""

    def __init__(self, rate: float, norm: Any, normalize_first: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate
        self.norm = norm
        self.normalize_first = normalize_first

    def build(self, inputs_shape: Shape) -> None:
        self._add("norm", self.norm, inputs_shape)
        dropout = ReplicaDropout(self.rate, dtype=self.dtype_policy, name="dropout")
        self._add("dropout", dropout, inputs_shape)

    def around(self, sublayer: Sublayer, x: Tensor, training: bool | None) -> tuple[Tensor, Any]:
        update, by_product = sublayer(self.norm.call(x, training) if self.normalize_first else x)
        x = x + self.dropout.call(update, training)
        return x if self.normalize_first else self.norm.call(x, training), by_product
