"""What a family of models declares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_transformer_runtime.errors import InputError

_ACTIVATIONS = {name: name for name in ("relu", "gelu", "silu", "tanh", "sigmoid", "mish")}
_ACTIVATIONS |= {"swish": "silu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class Config(dict[str, Any]):
    """A checkpoint's config.json."""

    def __missing__(self, name: str) -> Any:
        raise InputError(f"its config has no {name}")

    def require(self, **values: Any) -> None:
        """Refuses any other value. One that the config leaves out counts as the required one."""
        for name, value in values.items():
            if self.get(name, value) != value and (self[name] or value):
                raise InputError(f"our layers cannot express its {name} = {self[name]!r:.100}")

    def activation(self, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise InputError(f"our layers cannot express its activation {name!r:.100}")
        return _ACTIVATIONS[name]

    def end_token_id(self) -> int | None:
        """The first, where a chat model lists several."""
        ids = self.get("eos_token_id")
        first = ids[0] if isinstance(ids, list) else ids
        return first if first is not None and first < self["vocab_size"] else None


@dataclasses.dataclass(frozen=True)
class Family:
    """How a checkpoint becomes one of our models.

    Attributes:
        model: Our class.
        arguments: Its arguments, from the config.
        layers: For each of our sublayers, their module. `{}` is a layer's number, and `|` parts
            the names that a shared module may have.
        prefix: What their names start with in a model that has a head.
        convert: From our weight's path, their array and the model, to the array that we want.
        implied: From our weight's path, its shape and the config, to a value if they store none.
        unused: A pattern of their weights that change nothing in the outputs.
        linear_kernels: Whether their kernels are (outputs, inputs), as `torch.nn.Linear`'s are.
    """

    model: type
    arguments: Callable[[Config], dict[str, Any]]
    layers: dict[str, str]
    prefix: str = ""
    convert: Callable[[str, np.ndarray, Any], np.ndarray] = lambda path, array, model: array
    implied: Callable[[str, tuple, Config], np.ndarray | None] = lambda path, shape, config: None
    unused: str = ""
    linear_kernels: bool = True


def attention_names(ours: str, theirs: str, names: str) -> dict[str, str]:
    """For their names of the query, key, value and output projections."""
    pairs = zip(("query", "key", "value", "output"), names.split(), strict=True)
    return {f"{ours}.{role}_dense": f"{theirs}.{name}" for role, name in pairs}


def inside(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{ours}.{own}": f"{theirs}.{other}" for own, other in names.items()}
