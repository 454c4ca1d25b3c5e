"""From the last layer's states to logits: the second half of section 3.4 of the paper."""

import dataclasses
from collections.abc import Callable

import keras
from keras import ops

from keras_transformer.backend import Shape, Tensor
from keras_transformer.backend.tensors import indices
from keras_transformer.layers.base import SequenceLayer, register


@register
class OutputBias(SequenceLayer):
    """Adds a trained value for each token to float32 logits."""

    def build(self, logits_shape: Shape) -> None:
        self.bias = self.add_weight(shape=logits_shape[-1:], initializer="zeros", name="bias")

    def call(self, logits: Tensor) -> Tensor:
        return ops.add(logits, self.bias)


@dataclasses.dataclass(frozen=True)
class OutputHead:
    """scale · states Eᵀ + bias, in the forms that `call`, the loss and the search need."""

    embedding: keras.layers.ReversibleEmbedding
    bias: OutputBias | None
    scale: float

    def logits(self, states: Tensor) -> Tensor:
        """(..., width) -> float32 (..., vocabulary)."""
        logits = ops.cast(self.embedding(self._scaled(states), reverse=True), "float32")
        return logits if self.bias is None else self.bias(logits)

    def for_loop(self) -> Callable[[Tensor], Tensor]:
        """`logits` of (rows, width). With few rows, transposing E beforehand is much faster."""
        if self.embedding.quantization_mode:
            return self.logits
        columns = ops.transpose(ops.cast(self.table(), self.embedding.compute_dtype))

        def logits(rows: Tensor) -> Tensor:
            product = ops.cast(ops.matmul(self._scaled(rows), columns), "float32")
            return product if self.bias is None else self.bias.call(product)

        return logits

    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Y and T such that Y Tᵀ is `logits(rows)`. A bias is one more feature, which is 1."""
        rows, table = self._scaled(rows), self.table()
        if self.bias is None:
            return rows, table
        column = ops.cast(ops.expand_dims(self.bias.bias, 1), table.dtype)
        return ops.pad(rows, [(0, 0), (0, 1)], constant_values=1), ops.concatenate(
            [table, column], 1
        )

    def table(self) -> Tensor:
        """E as (vocabulary, width) floats, also if it is stored quantized."""
        embedding = self.embedding
        if embedding.tie_weights:
            return input_table(embedding)
        if not embedding.quantization_mode:
            return ops.transpose(embedding.reverse_embeddings)
        units = ops.eye(embedding.output_dim, dtype=embedding.compute_dtype)
        return ops.transpose(embedding(units, reverse=True))

    def _scaled(self, states: Tensor) -> Tensor:
        return states if self.scale == 1 else states * self.scale


def input_table(embedding: keras.layers.Embedding) -> Tensor:
    """(vocabulary, width) floats, also if they are stored quantized."""
    if embedding.quantization_mode:
        return embedding(indices(embedding.input_dim))
    return ops.convert_to_tensor(embedding.embeddings)
