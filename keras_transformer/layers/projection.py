"""Fast ways to apply stock Keras layers.

The weights live in `Dense`, `EinsumDense` and `ReversibleEmbedding`, so that `quantize` and LoRA
find them. Unless a layer is quantized, we multiply by its weights ourselves.
"""

import math

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.tensors import matrix_product, take_rows
from keras_transformer.layers.lora import factors_of, frozen_kernel, has_factors_by_head


def project(layer: keras.Layer, inputs: Tensor, input_axes: int = 1) -> Tensor:
    """`layer(inputs)` as one plain matrix product over the last `input_axes` axes.

    TensorFlow fuses that form with its bias, and differentiates it without transposing.
    """
    if layer.quantization_mode:
        return layer(inputs)
    is_apart = layer.lora_enabled and not has_factors_by_head(layer)
    kernel = ops.cast(frozen_kernel(layer) if is_apart else layer.kernel, inputs.dtype)
    fan_in, output_shape = math.prod(kernel.shape[:input_axes]), tuple(kernel.shape[input_axes:])
    rows = ops.reshape(inputs, (-1, fan_in))
    outputs = matrix_product(rows, ops.reshape(kernel, (fan_in, -1)))
    if layer.bias is not None:
        outputs = ops.add(outputs, ops.reshape(ops.cast(layer.bias, inputs.dtype), (-1,)))
    if is_apart:
        outputs = outputs + _low_rank_product(rows, *factors_of(layer))
    return reshape_rows(outputs, inputs, input_axes, output_shape)


def _low_rank_product(rows: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """LoRA's s (x A) B."""
    narrow = ops.matmul(rows, ops.cast(down, rows.dtype))
    return ops.matmul(narrow if scale == 1 else narrow * scale, ops.cast(up, rows.dtype))


def reshape_rows(rows: Tensor, inputs: Tensor, input_axes: int, row_shape: tuple) -> Tensor:
    """Gives a matrix the axes of `inputs` but for its last `input_axes`, then `row_shape`."""
    leading = tuple(inputs.shape[:-input_axes])
    if not all(isinstance(size, int) and size for size in leading[1:]):
        leading = ops.shape(inputs)[:-input_axes]
    elif leading[:1] == (None,):
        leading = (-1, *leading[1:])  # A constant shape saves ops in every decoding step.
    return ops.reshape(rows, (*leading, *row_shape))


def look_up(embedding: keras.layers.Embedding, token_ids: Tensor) -> Tensor:
    """`embedding(token_ids)`, with a dense gradient: Adam mis-steps on repeated sparse rows."""
    if embedding.quantization_mode or keras.backend.is_keras_tensor(token_ids):
        return embedding(token_ids)
    # The reshape changes nothing going forward, and makes the gradient dense going back.
    table = ops.reshape(embedding.embeddings, (embedding.input_dim, embedding.output_dim))
    return ops.cast(take_rows(table, token_ids), embedding.compute_dtype)


def float_kernel(layer: keras.Layer, input_axes: int = 1) -> Tensor:
    """The (inputs, outputs) matrix that a layer multiplies by, also if it is quantized."""
    input_shape = tuple(layer.kernel.shape[:input_axes])
    count = math.prod(input_shape)
    if not layer.quantization_mode:
        return ops.reshape(layer.kernel, (count, -1))
    units = ops.reshape(ops.eye(count, dtype=layer.compute_dtype), (1, count, *input_shape))
    return ops.reshape(layer(units) - layer(0 * units), (count, -1))
