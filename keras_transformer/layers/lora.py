"""LoRA (Hu et al., 2022): a frozen kernel W gets the update s A B, where A and B have a low rank.

Keras's layers hold the factors, so that saving merges them and a quantized layer adds them.
`project` computes x W + s (x A) B, which needs neither the sum of the kernels nor W's gradient.
"""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor

_KERAS_FACTORS, _OUR_FACTORS = ("lora_kernel_a", "lora_kernel_b"), ("lora_down", "lora_up")


class Factors(NamedTuple):
    """An update in PEFT's shapes, transposed."""

    down: Tensor  # A, which is (inputs, rank)
    up: Tensor  # B, which is (rank, outputs)
    scale: float


class HeadsWithLora(keras.layers.EinsumDense):
    """What a projection to (heads, size) becomes with LoRA. All its heads share one A.

    Keras gives each head an A of its own and all one B. It still sees factors of that form here,
    with heads times the rank, whose product is the same.
    """

    _is_loading = False

    @property
    def lora_kernel_a(self) -> Tensor:
        if self._is_loading:
            return self.lora_down
        down, heads = ops.convert_to_tensor(self.lora_down), self.partial_output_shape[1]
        spread = down[:, None, None, :] * ops.eye(heads, dtype=down.dtype)[None, :, :, None]
        return ops.reshape(spread, (down.shape[0], heads, -1))

    @property
    def lora_kernel_b(self) -> Tensor:
        if self._is_loading:
            return self.lora_up
        _, heads, size = self.partial_output_shape
        by_head = ops.transpose(ops.reshape(self.lora_up, (-1, heads, size)), (1, 0, 2))
        return ops.reshape(by_head, (-1, size))

    def load_own_variables(self, store: Any) -> None:
        self._is_loading = True  # Keras sets the factors to zero, since the file has them merged.
        try:
            super().load_own_variables(store)
        finally:
            self._is_loading = False

    def quantize(self, mode: str | None = None, type_check: bool = True, **kwargs: Any) -> None:
        super().quantize(mode, type_check=False, **kwargs)  # Or Keras would skip this subclass.


def add_lora(
    layer: keras.Layer, rank: int, alpha: float | None, shares_with: keras.Layer | None = None
) -> None:
    """Gives a `Dense` or an `EinsumDense` float32 factors, with the A of `shares_with` if given."""
    shape = tuple(layer.kernel.shape)
    layer.enable_lora(rank, alpha)
    makes_heads = has_factors_by_head(layer)
    if not (makes_heads or shares_with):
        return
    inputs, *outputs = shape
    _drop_factors(layer)
    layer._tracker.unlock()  # A built layer takes no new weights otherwise.
    options = {"dtype": "float32", "regularizer": layer.kernel_regularizer}
    if shares_with:
        down = _variables(shares_with)[0]
    else:
        down = layer.add_weight((inputs, rank), "he_uniform", name="lora_kernel_a", **options)
    up = layer.add_weight((rank, math.prod(outputs)), "zeros", name="lora_kernel_b", **options)
    for name, factor in zip(
        _OUR_FACTORS if makes_heads else _KERAS_FACTORS, (down, up), strict=True
    ):
        setattr(layer, name, factor)
    layer._tracker.lock()
    if makes_heads:
        layer.__class__ = HeadsWithLora


def remove_lora(layer: keras.Layer) -> None:
    """Drops a layer's update, and lets its kernel train again."""
    _drop_factors(layer)
    if not layer.quantization_mode:
        layer._kernel.trainable = layer.trainable
    if isinstance(layer, HeadsWithLora):
        layer.__class__ = keras.layers.EinsumDense
    layer.lora_enabled, layer.lora_rank, layer.lora_alpha = False, None, None


def factors_of(layer: keras.Layer) -> Factors:
    """Those of Keras's own LoRA on a projection to heads come with heads times the rank."""
    (down, up), scale = _variables(layer), layer.lora_alpha / layer.lora_rank
    if has_factors_by_head(layer):
        inputs, heads, rank = down.shape
        blocks = ops.eye(heads)[:, None, :, None] * ops.convert_to_tensor(up)[None, :, None, :]
        down, up = ops.reshape(down, (inputs, -1)), ops.reshape(blocks, (heads * rank, -1))
    elif len(down.shape) > 2:
        down = ops.reshape(down, (-1, down.shape[-1]))
    return Factors(down, up, scale)


def set_factors(layer: keras.Layer, down: Any, up: Any) -> None:
    for variable, values in zip(_variables(layer), (down, up), strict=True):
        variable.assign(ops.reshape(values, variable.shape))


def redraw_down(layer: keras.Layer) -> None:
    """Gives A random values again. While both factors are zero, neither has a gradient."""
    down, _ = _variables(layer)
    down.assign(keras.initializers.HeUniform()(down.shape))


def has_factors_by_head(layer: keras.Layer) -> bool:
    """Whether it has Keras's own LoRA, in a form that is not PEFT's."""
    if not (layer.lora_enabled and type(layer) is keras.layers.EinsumDense):
        return False
    return layer.equation == "btd,dhk->bthk"


def is_factor(weight: keras.Variable) -> bool:
    return weight.name.startswith("lora_")


def frozen_kernel(layer: keras.Layer) -> keras.Variable:
    """`layer.kernel` without any update."""
    return layer._kernel if layer.lora_enabled else layer.kernel


def merged_kernel(layer: keras.Layer) -> Tensor:
    """In float32. `layer.kernel` is rounded to the dtype in which the layer computes."""
    kernel = ops.cast(frozen_kernel(layer), "float32")
    if not layer.lora_enabled:
        return kernel
    down, up, scale = factors_of(layer)
    return kernel + ops.reshape(ops.matmul(down, scale * ops.convert_to_tensor(up)), kernel.shape)


def _variables(layer: keras.Layer) -> tuple[keras.Variable, keras.Variable]:
    if isinstance(layer, HeadsWithLora):
        return layer.lora_down, layer.lora_up
    return layer.lora_kernel_a, layer.lora_kernel_b


def _drop_factors(layer: keras.Layer) -> None:
    """With `del`, Keras would collect the garbage of the whole process each time."""
    for variable in _variables(layer):
        layer._untrack_variable(variable)
    for name in _OUR_FACTORS if isinstance(layer, HeadsWithLora) else _KERAS_FACTORS:
        setattr(layer, name, None)
