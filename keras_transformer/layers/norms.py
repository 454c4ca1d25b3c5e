"""Layer normalisation (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019)."""

from typing import Any

from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.backend.gradients import standardized
from keras_transformer.layers.base import SequenceLayer, register


@register
class LayerNorm(SequenceLayer):
    """(x - mean) / √(variance + ε) · γ + β over the last axis, computed in float32."""

    centers = True

    def __init__(self, epsilon: float, use_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.use_bias = use_bias and self.centers

    def build(self, inputs_shape: Shape) -> None:
        vector = {"shape": (inputs_shape[-1],), "autocast": False}
        self.gamma = self.add_weight(initializer="ones", name="gamma", **vector)
        if self.use_bias:
            self.beta = self.add_weight(initializer="zeros", name="beta", **vector)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = ops.cast(inputs, self.variable_dtype)
        x = standardized(x, self.epsilon, center=self.centers, training=training) * self.gamma
        return ops.cast(ops.add(x, self.beta) if self.use_bias else x, inputs.dtype)


@register
class RMSNorm(LayerNorm):
    """x / √(mean(x²) + ε) · γ."""

    centers = False


NORMS = {"layer": LayerNorm, "rms": RMSNorm}


def norm_for(owner: Any, name: str) -> SequenceLayer:
    """A norm as the layer options of `owner` ask for."""
    options = (owner.layer_norm_epsilon, owner.use_bias)
    return NORMS[owner.norm](*options, dtype=owner.dtype_policy, name=name)
