"""What LoRA has made of a model, apart from the model: it can be stored, or be put into another."""

import dataclasses
import json
from collections.abc import Mapping
from typing import IO, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_transformer.layers.lora import Factors, factors_of, is_factor
from keras_transformer.layers.sublayers import lora_layers, named_sublayers
from keras_transformer.models.copies import checksum_of
from keras_transformer.models.lora import projections_of


@dataclasses.dataclass
class Base:
    """The model as it was before any adapter.

    Attributes:
        checksum: Of the model without its head, unless it is quantized.
        originals: By their ids, the weights that an adapter may change whole, and their values.
        norms: The same for the weights of its norms, which a user may unfreeze.
    """

    checksum: str | None
    norms: list[tuple[keras.Variable, np.ndarray]]
    originals: dict[int, tuple[keras.Variable, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )

    @classmethod
    def of(cls, model: keras.Model, body: keras.Model) -> Self:
        is_quantized = any(layer.quantization_mode for _, layer in named_sublayers(body))
        norms = [
            (weight, np.array(ops.convert_to_numpy(weight)))
            for path, layer in named_sublayers(body)
            for weight in (layer.weights if path.endswith("norm") else ())
        ]
        base, inside = cls(None if is_quantized else checksum_of(body.weights), norms), _ids(body)
        for weight in model.weights:
            if id(weight) not in inside:
                base.keep(weight)
        return base

    def keep(self, weight: keras.Variable) -> None:
        self.originals[id(weight)] = weight, self.value_of(weight)

    def restore(self) -> None:
        """Puts back what an adapter has changed whole, or has been free to train."""
        unfrozen = [(weight, original) for weight, original in self.norms if weight.trainable]
        for weight, original in (*unfrozen, *self.originals.values()):
            weight.assign(original)

    def value_of(self, weight: keras.Variable) -> np.ndarray:
        kept = self.originals.get(id(weight))
        return kept[1] if kept else np.array(ops.convert_to_numpy(weight))

    def has_changed(self, weight: keras.Variable) -> bool:
        kept = self.originals.get(id(weight))
        return bool(kept and not np.array_equal(kept[1], ops.convert_to_numpy(weight)))


class Adaptation(NamedTuple):
    updates: Mapping[str, Factors]  # Arrays, by the path of each projection outside the head
    changed_whole: list[str]  # The paths of the other layers that are not as in the base
    base: str | None  # Its checksum

    @classmethod
    def of(cls, model: keras.Model, body: keras.Model, base: Base) -> Self:
        inside, adapted, updates = _ids(body), lora_layers(model), {}
        for path, layer in projections_of(model).items():
            if path in adapted and _ids(layer) <= inside:
                down, up, scale = factors_of(layer)
                updates[path] = Factors(ops.convert_to_numpy(down), ops.convert_to_numpy(up), scale)

        def has_changed(weight: keras.Variable) -> bool:
            if id(weight) not in inside:  # If only the encoder got LoRA, no head was kept.
                return id(weight) not in base.originals or base.has_changed(weight)
            return (weight.trainable and not is_factor(weight)) or base.has_changed(weight)

        changed = [
            path
            for path, layer in named_sublayers(model)
            if not any(named_sublayers(layer))
            and (any(map(has_changed, layer.weights)) or path in adapted.keys() - updates)
        ]
        return cls(updates, changed, base.checksum)

    def write(self, stream: IO[bytes]) -> None:
        scales = {path: float(update.scale) for path, update in self.updates.items()}
        facts = {"scales": scales, "changed_whole": self.changed_whole, "base": self.base}
        arrays = {f"{path}/down": update.down for path, update in self.updates.items()}
        arrays |= {f"{path}/up": update.up for path, update in self.updates.items()}
        np.savez(stream, facts=json.dumps(facts), **arrays)

    @classmethod
    def read(cls, stream: IO[bytes]) -> Self:
        with np.load(stream) as arrays:
            facts = json.loads(str(arrays["facts"]))
            updates = {
                path: Factors(arrays[f"{path}/down"], arrays[f"{path}/up"], scale)
                for path, scale in facts["scales"].items()
            }
        return cls(updates, facts["changed_whole"], facts["base"])


@dataclasses.dataclass
class Merged:
    """The adaptation that is merged into a loaded model, and that model's checksum then."""

    adaptation: Adaptation
    checksum: str


def _ids(layer: keras.Layer) -> set[int]:
    return {id(weight) for weight in layer.weights}
