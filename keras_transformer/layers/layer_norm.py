"""Layer normalisation with its gradient written out."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.layers.base import SequenceLayer, arguments_of, register


@register
class LayerNorm(SequenceLayer):
    """The result and the weights of Keras's `LayerNormalization`, in half the passes to train."""

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, inputs_shape: Shape) -> None:
        shape = (inputs_shape[-1],)
        self.gamma = self.add_weight(shape=shape, initializer="ones", autocast=False, name="gamma")
        self.beta = self.add_weight(shape=shape, initializer="zeros", autocast=False, name="beta")

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        wide = ops.cast(inputs, self.variable_dtype)
        # Exported graphs, which never train, stay free of custom gradients.
        standard = self._standardize_to_train(wide) if training else self._standardize(wide)[0]
        return ops.cast(ops.add(standard * self.gamma, self.beta), inputs.dtype)

    def _standardize(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        centered = inputs - _mean(inputs)
        scale = ops.rsqrt(_mean(centered * centered) + self.epsilon)
        return centered * scale, scale

    def _standardize_to_train(self, inputs: Tensor) -> Tensor:
        @ops.custom_gradient
        def standardize(inputs: Tensor) -> tuple[Tensor, Callable]:
            standard, scale = self._standardize(inputs)

            def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
                upstream = args[0] if upstream is None else upstream
                return (upstream - _mean(upstream) - standard * _mean(upstream * standard)) * scale

            return standard, gradient

        return standardize(inputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, LayerNorm)


def _mean(tensor: Tensor) -> Tensor:
    return ops.mean(tensor, axis=-1, keepdims=True)
