"""The "Add & Norm" box of the paper's Figure 1."""

from typing import Any

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import SequenceLayer, arguments_of, register
from keras_transformer.layers.dropout import ReplicaDropout
from keras_transformer.layers.layer_norm import LayerNorm


@register
class Residual(SequenceLayer):
    """Wraps a sublayer f as `leave(x, f(enter(x)))`, on (batch, length, width) tensors.

    That is norm(x + dropout(f(x))), or with `normalize_first` x + dropout(f(norm(x))).
    """

    def __init__(self, rate: float, epsilon: float, normalize_first: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate
        self.epsilon = epsilon
        self.normalize_first = normalize_first
        self.norm = LayerNorm(epsilon, dtype=self.dtype_policy, name="norm")
        self.dropout = ReplicaDropout(rate, dtype=self.dtype_policy, name="dropout")

    def build(self, inputs_shape: Shape) -> None:
        self.norm.build(inputs_shape)

    def enter(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.norm.call(inputs, training) if self.normalize_first else inputs

    def leave(self, inputs: Tensor, update: Tensor, training: bool | None = None) -> Tensor:
        outputs = inputs + self.dropout.call(update, training)
        return outputs if self.normalize_first else self.norm.call(outputs, training)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, Residual)
