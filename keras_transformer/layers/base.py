"""What all of our layers share."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.backend import Shape, Tensor
from keras_transformer.errors import InputError

register: Callable[[Any], Any] = keras.saving.register_keras_serializable("keras_transformer")


class SequenceLayer(keras.layers.Layer):
    """A layer whose output has the shape and the Keras mask of its first input."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def compute_output_shape(self, input_shape: Shape, *other_shapes: Shape) -> Shape:
        return input_shape

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # Tracing `call` reports a bad mask while the model is wired, and sees optional outputs.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def _as_compute_dtype(self, tensor: Tensor) -> Tensor:
        """Keras casts the arguments of `call` alone; other entry points use this."""
        return keras.ops.cast(tensor, self.compute_dtype)


def arguments_of(instance: object, declared_by: type) -> dict[str, Any]:
    """For `get_config`: the arguments of a class's `__init__`, read from same-named attributes."""
    parameters = list(inspect.signature(vars(declared_by)["__init__"]).parameters.values())[1:]
    named = (parameter for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD)
    arguments = {parameter.name: getattr(instance, parameter.name) for parameter in named}
    return {
        name: keras.activations.serialize(value) if name == "activation" else value
        for name, value in arguments.items()
    }


def sequence_width(name: str, shape: Shape, expected: int | None = None) -> int:
    """The last size of a (batch, length, width) shape, which must be `expected` if given."""
    shape = tuple(shape)
    width = shape[-1] if len(shape) == 3 else None
    if width is None or expected not in (None, width):
        raise InputError(
            f"`{name}` must have shape (batch, length, {expected or 'width'}), but has {shape}."
        )
    return width
