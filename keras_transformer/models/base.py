"""What Keras asks of all our models: configs, LoRA and exports. There is no mathematics here."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.basics import BACKEND
from keras_transformer.errors import InputError, check_at_least, check_positive
from keras_transformer.layers.base import arguments_of
from keras_transformer.layers.lora import (
    Factors,
    add_lora,
    factors_of,
    is_factor,
    redraw_down,
    remove_lora,
    set_factors,
)
from keras_transformer.layers.sublayers import (
    apply_sublayer_changes,
    lora_layers,
    sharing_sublayers,
    sublayer_changes,
    sublayer_ids,
)
from keras_transformer.models.adaptation import Adaptation, Base, Merged
from keras_transformer.models.copies import checksum_of, with_vocabulary
from keras_transformer.models.fitting import FittingModel
from keras_transformer.models.lora import adapt, chosen_projections, projections_of


class BaseModel(FittingModel):
    _checkpoint_json: str | None = None  # Keras neither tracks nor interprets text.
    _base: Base | None = None  # With an adapter
    _merged: Merged | None = None

    @property
    def checkpoint_config(self) -> dict[str, Any] | None:
        """An imported model's config.json, which `export_transformers` needs."""
        return json.loads(self._checkpoint_json) if self._checkpoint_json else None

    @checkpoint_config.setter
    def checkpoint_config(self, config: Mapping[str, Any] | None) -> None:
        self._checkpoint_json = json.dumps(config) if config else None

    def enable_lora(
        self, rank: int, alpha: float | None = None, targets: str | Sequence[str] | None = None
    ) -> None:
        """Freezes every weight, and lets projections learn a low-rank update: x W + s (x A) B.

        The factors have PEFT's shapes, and are float32 whatever the model's dtype is. The layers of
        a task's head are left to train whole. Saving and exporting merge the updates in, and
        `save_adapter` stores them alone. A compiled model gets a fresh optimizer.

        Args:
            rank: The width between A and B.
            alpha: The scale s is this over the rank. By default it is 1.
            targets: The projections to adapt; by default all that are trainable. Attention has
                "query", "key", "value" and "attention_output", and a feed-forward network has
                "gate", "intermediate" and "output". Parts of a path choose too, such as
                "cross_attention.query" or "decoder_layers.5", and so do PEFT's names, as "q_proj".
        """
        check_at_least(1, rank=rank)
        check_positive(alpha=alpha)
        if lora_layers(self):
            raise InputError("This model has LoRA already.")
        if not all(layer.built for layer in self.layers):
            raise InputError("LoRA needs all the weights. Call the model on a batch first.")
        projections = chosen_projections(self._body(), targets)
        if any(layer.kernel_constraint for layer in projections.values()):
            raise InputError("LoRA cannot keep a `kernel_constraint`. Make the model without one.")
        with _adapting(self):
            adapt(projections, rank, alpha, self.checkpoint_config)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `load_weights`. The file has any LoRA merged in, so the model's starts anew."""
        super().load_weights(*args, **kwargs)
        self._base = self._body()._base = self._merged = None
        for layer in projections_of(self).values():
            if layer.lora_enabled and not ops.convert_to_numpy(factors_of(layer).up).any():
                redraw_down(layer)

    def resize_vocabulary(self, size: int) -> Self:
        """A copy of the model with `size` token ids, not compiled, and with any LoRA merged in.

        The old tokens keep their rows. New ones start near the mean of those, so that they take
        little from the old tokens' probabilities (Hewitt, 2021).
        """
        return with_vocabulary(self, self._body(), size)

    def _body(self) -> keras.Model:
        """The model without the head of a task."""
        return self

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `export`. By default it takes int32 ids of any batch size and length, or images.

        The SavedModel of a text encoder has `serve_with_segments` beside `serve`.
        """
        others = self._signatures()
        serve = others.pop("serve")
        if input_signature or not others or format != "tf_saved_model" or BACKEND == "torch":
            return super().export(filepath, format, verbose, input_signature or [serve], **kwargs)
        archive = keras.export.ExportArchive()
        archive.track_and_add_endpoint("serve", self, [serve], **kwargs)
        for name, specs in others.items():
            archive.add_endpoint(name, self.__call__, [specs], **kwargs)
        return archive.write_out(filepath, verbose=verbose is not False)

    @property
    def _default_save_signature(self) -> Callable[..., Any] | None:
        """TensorFlow's private hook for the `serving_default` of `tf.saved_model.save`."""
        if BACKEND != "tensorflow":  # Keras reads every attribute when it saves.
            return None
        import tensorflow as tf

        def tensor_spec(spec: keras.InputSpec) -> Any:
            return tf.TensorSpec(spec.shape, spec.dtype, spec.name)

        specs = keras.tree.map_structure(tensor_spec, self.input_specs())
        return tf.function(lambda inputs: self(inputs), [specs], autograph=False)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Another such hook. TF Serving finds no variable that only Keras's wrapper leads to."""
        children = super()._trackable_children(save_type, **kwargs)
        if save_type != "savedmodel":
            return children
        return {"all_variables": [variable.value for variable in self.variables]} | children

    def input_specs(self) -> Any:
        """The `keras.InputSpec` of the plainest call's input, or a dictionary of several."""
        return self._signatures()["serve"]

    def _signatures(self) -> dict[str, Any]:
        """The `InputSpec`s of each way to call the model. The plainest is named "serve"."""
        raise NotImplementedError

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        return layer_call  # Each layer does it for itself, which is what saves memory.

    def get_config(self) -> dict[str, Any]:
        origin = {"checkpoint_json": self._checkpoint_json} if self._checkpoint_json else {}
        sublayers = sublayer_changes(self) | sublayer_ids(self)
        return keras.Layer.get_config(self) | arguments_of(self) | sublayers | origin

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments = dict(config)
        changes, origin = arguments.pop("sublayers", None), arguments.pop("checkpoint_json", None)
        with sharing_sublayers(arguments.pop("sublayer_ids", None)):
            model = cls(**arguments)
        model._checkpoint_json = origin
        apply_sublayer_changes(model, changes)
        return model


def base_of(model: BaseModel) -> Base:
    """The model as it was before its adapter, or as it is if it has none."""
    return model._base or Base.of(model, model._body())


def known_adaptation(model: BaseModel) -> Adaptation | None:
    """What LoRA has made of the model or of its encoder, or else what is known to be merged in."""
    if base := model._base or model._body()._base:
        return Adaptation.of(model, model._body(), base)
    is_as_loaded = model._merged and model._merged.checksum == checksum_of(model._body().weights)
    return model._merged.adaptation if model._merged and is_as_loaded else None


def has_merged_adapter(model: BaseModel) -> bool:
    return model._merged is not None


def note_merged(model: BaseModel, adaptation: Adaptation) -> None:
    """Lets a loaded model give the adapter that is merged into it, until its weights change."""
    model._merged = Merged(adaptation, checksum_of(model._body().weights))


def adaptation_of(model: BaseModel) -> Adaptation:
    """The model's LoRA, or else the one that its folder kept beside the merged weights."""
    adaptation = known_adaptation(model)
    if not adaptation and model._merged:
        raise InputError(
            "This model has changed since it was loaded, so the adapter that is merged into "
            "it no longer describes it. Load it again."
        )
    updates = adaptation.updates.values() if adaptation else ()
    if lora_layers(model) and not any(update.down.any() for update in updates):
        raise InputError(
            "This model has no adapter, since Keras's `load_weights` merges LoRA into the frozen "
            "weights. Call `save_adapter` before that, or keep `kt.callbacks.Checkpoints`."
        )
    if not (adaptation and updates):
        raise InputError(
            "This model has no adapter. It gets one from `enable_lora`, or from training with "
            "`lora_rank`. An import merges its adapter for good, as runs of earlier releases did."
        )
    return adaptation


def set_adapter(
    model: BaseModel,
    updates: Sequence[Mapping[str, Factors]],
    values: Sequence[tuple[keras.Variable, np.ndarray]],
) -> None:
    """Takes any earlier adapter out of the model, and puts this one in.

    Args:
        model: It is frozen as by `enable_lora`.
        updates: Groups of projections that share their A, by path.
        values: The weights that the adapter changes whole.
    """
    projections = projections_of(model)
    with _adapting(model) as base:
        for layer in projections.values():
            if layer.lora_enabled:
                remove_lora(layer)
        base.restore()
        for weight, array in values:
            base.keep(weight)
            weight.assign(array)
        for group in updates:
            first = None
            for path, (down, up, scale) in group.items():
                add_lora(layer := projections[path], len(up), scale * len(up), first)
                set_factors(layer, down, up)
                first = first or layer


@contextlib.contextmanager
def _adapting(model: BaseModel) -> Iterator[Base]:
    """Freezes all but the head, and afterwards compiles for the weights that then train."""
    optimizer = _unused(model.optimizer) if model.compiled else None
    model._base = base = base_of(model)
    yield base
    for weight in model._body().weights:
        if not is_factor(weight):
            weight.trainable = False
    model.train_function = model.test_function = model.predict_function = None
    if model.compiled:
        model._recompile(optimizer)


def _unused(optimizer: keras.Optimizer | None) -> keras.Optimizer | None:
    """The optimizer itself if it has no state yet, or else a new one with its settings."""
    if optimizer is None or not optimizer.built:
        return optimizer
    try:
        return type(optimizer).from_config(optimizer.get_config())
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            "LoRA needs a fresh optimizer, and Keras cannot copy this one or its schedule. "
            "Call `compile` with a new one, and then `enable_lora`."
        ) from error
