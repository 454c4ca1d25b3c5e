"""What all of our layers share."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.backend import Shape, Tensor
from keras_transformer.backend.rematerialization import rematerializable
from keras_transformer.layers.activations import activation_name
from keras_transformer.layers.sublayers import (
    HasSublayers,
    apply_sublayer_changes,
    sublayer_changes,
)
from keras_transformer_runtime.errors import InputError

register: Callable[[Any], Any] = keras.saving.register_keras_serializable("keras_transformer")


class SequenceLayer(HasSublayers):
    """A layer whose output has the shape and the Keras mask of its first input."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def compute_output_shape(self, *shapes: Shape, **named_shapes: Shape) -> Shape:
        return [*shapes, *named_shapes.values()][0]

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # Tracing `call` reports a bad mask while the model is wired, and sees optional outputs.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        as_the_scope_asks = super().rematerialized_call
        return rematerializable(
            self, layer_call, lambda pure: as_the_scope_asks(pure, *args, **kwargs)
        )

    def _as_compute_dtype(self, tensor: Tensor) -> Tensor:
        """Keras casts the arguments of `call` alone; other entry points use this."""
        return keras.ops.cast(tensor, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | arguments_of(self)

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return config and config | sublayer_changes(self)

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)
        apply_sublayer_changes(self, (config or {}).get("sublayers"))


def arguments_of(instance: object) -> dict[str, Any]:
    """For `get_config`: the arguments of our `__init__`s, read from same-named attributes.

    Those of a user's subclass are left to that class.
    """
    declaring = next(
        kind
        for kind in type(instance).__mro__
        if kind.__module__.startswith("keras_transformer.") and "__init__" in vars(kind)
    )
    signature = inspect.signature(vars(declaring)["__init__"])
    names = [name for name in signature.parameters if name not in ("self", "kwargs")]
    return {name: _stored(name, getattr(instance, name)) for name in names}


def _stored(name: str, value: Any) -> Any:
    if name == "activation":
        return activation_name(value)
    return keras.saving.serialize_keras_object(value) if hasattr(value, "get_config") else value


def sequence_width(name: str, shape: Shape, expected: int | None = None) -> int:
    """The last size of a (batch, length, width) shape, which must be `expected` if given."""
    shape = tuple(shape)
    width = shape[-1] if len(shape) == 3 else None
    if width is None or expected not in (None, width):
        raise InputError(
            f"`{name}` must have shape (batch, length, {expected or 'width'}), but has {shape}."
        )
    return width
