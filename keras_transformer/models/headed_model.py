"""An encoder with a head for a task: what classifiers and embedding models share."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import check_type
from keras_transformer.layers.base import KerasOptions
from keras_transformer.layers.encoder_layer import rows_at
from keras_transformer.layers.masks import all_of
from keras_transformer.layers.pooling import pool
from keras_transformer.models.base import BaseModel
from keras_transformer.models.encoder_model import EncoderModel

FINE_TUNING_RATE = 5e-5


class HeadedModel(BaseModel):
    """It takes the inputs of its `encoder`. Its head computes in float32, whatever the policy."""

    def __init__(self, encoder: EncoderModel, **kwargs: Unpack[KerasOptions]) -> None:
        check_type(EncoderModel, encoder=encoder)
        super().__init__(**{"dtype": encoder.dtype_policy, **kwargs})
        self.encoder = encoder

    @property
    def use_xla(self) -> bool:
        return self.encoder.use_xla

    @use_xla.setter
    def use_xla(self, value: bool) -> None:
        self.encoder.use_xla = value

    @property
    def checkpoint_config(self) -> dict[str, Any] | None:
        return self.encoder.checkpoint_config

    @checkpoint_config.setter
    def checkpoint_config(self, config: Mapping[str, Any] | None) -> None:
        self.encoder.checkpoint_config = config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Whatever the config has of the encoder's arguments, such as `dtype`, goes there."""
        config, stored = dict(config), config["encoder"]
        # The head's config lists the changes to all sublayers, the encoder's too.
        inner = {name: value for name, value in stored["config"].items() if name != "sublayers"}
        for name in (config.keys() & inner.keys()) - {"name", "trainable", "sublayer_ids"}:
            inner[name] = config.pop(name)
        stored = stored | {"config": inner, "compile_config": None}
        config["encoder"] = keras.saving.deserialize_keras_object(stored, custom_objects)
        return super().from_config(config)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`. A model that is not compiled gets the defaults of `compile`."""
        if not self.compiled:
            self.compile()
        return super().fit(*args, **kwargs)

    def hidden_states(self, inputs: Any) -> list[Tensor]:
        """Those of the encoder."""
        return self.encoder.hidden_states(inputs)

    def attention_scores(self, inputs: Any) -> dict[str, Tensor]:
        """Those of the encoder."""
        return self.encoder.attention_scores(inputs)

    def _pooled(
        self,
        inputs: Any,
        kinds: Sequence[str],
        training: bool | None,
        is_pooled: Tensor | None = None,
    ) -> Tensor:
        """Float32 (batch, kinds · width), of the real tokens at which any `is_pooled` is True."""
        mask = all_of(self.encoder.compute_mask(inputs), is_pooled)
        if tuple(kinds) != ("first",):
            states = self.encoder(inputs, training=training)
            return ops.concatenate([pool(states, mask, kind) for kind in kinds], axis=1)
        rows = inputs["token_ids"] if isinstance(inputs, Mapping) else inputs
        places = ops.zeros((ops.shape(ops.convert_to_tensor(rows))[0], 1), "int32")
        if mask is not None:  # Padding or a prompt may come first.
            places += ops.cast(ops.argmax(ops.cast(mask, "float32"), axis=1), "int32")[:, None]
            mask = ops.any(mask, axis=1, keepdims=True)
        return pool(self._states_at(inputs, places, training), mask, "first")

    def _states_at(self, inputs: Any, places: Tensor, training: bool | None) -> Tensor:
        """The encoder's `states_at`. Only its call casts its weights to a precision of its own."""
        if self.compute_dtype != self.encoder.compute_dtype:
            return rows_at(self.encoder(inputs, training=training), places)
        return self.encoder.states_at(inputs, places, training)

    def _input_mask(self, inputs: Any) -> Tensor | None:
        return self.encoder.compute_mask(inputs)

    def _body(self) -> keras.Model:
        return self.encoder

    def _signatures(self) -> dict[str, Any]:
        return self.encoder._signatures()
