"""The position-wise feed-forward network: section 3.3 of the paper."""

from typing import Any

import keras

from keras_transformer.backend import Shape, Tensor
from keras_transformer.errors import InputError, check_at_least, check_number
from keras_transformer.layers.base import SequenceLayer, arguments_of, register
from keras_transformer.layers.dropout import ReplicaDropout
from keras_transformer.layers.projection import project, reshape_rows


@register
class FeedForward(SequenceLayer):
    """activation(x W₁ + b₁) W₂ + b₂ at every position: (..., width) -> (..., width).

    Args:
        intermediate_dim: The width between the two products.
        activation: A Keras activation, or its name.
        activation_dropout: The dropout rate after the activation.

    >>> tuple(kt.FeedForward(64)(np.ones((2, 5, 16))).shape)
    (2, 5, 16)
    """

    def __init__(
        self,
        intermediate_dim: int,
        *,
        activation: Any = "relu",
        activation_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(1, intermediate_dim=intermediate_dim)
        check_number(0, below=1, activation_dropout=activation_dropout)
        self.intermediate_dim = intermediate_dim
        self.activation = keras.activations.get(activation)
        self.activation_dropout = activation_dropout

    def build(self, inputs_shape: Shape) -> None:
        width, dtype = inputs_shape[-1], self.dtype_policy
        self.intermediate_dense = keras.layers.Dense(
            self.intermediate_dim, dtype=dtype, name="intermediate"
        )
        self.intermediate_dense.build((None, width))
        self.output_dense = keras.layers.Dense(width, dtype=dtype, name="output")
        self.output_dense.build((None, self.intermediate_dim))
        self.hidden_dropout = ReplicaDropout(self.activation_dropout, dtype=dtype, name="dropout")

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        width = self.output_dense.units
        if inputs.shape[-1] != width:
            raise InputError(f"`inputs` must have shape (..., {width}), but has {inputs.shape}.")
        # Kept flat, so that TensorFlow fuses the first product with its activation.
        rows = keras.ops.reshape(inputs, (-1, width))
        hidden = self.activation(project(self.intermediate_dense, rows))
        outputs = project(self.output_dense, self.hidden_dropout.call(hidden, training))
        return reshape_rows(outputs, inputs, 1, (width,))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self, FeedForward)
