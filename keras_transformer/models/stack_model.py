"""What the three models share: their options, their sublayers, and what Keras does to them."""

from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.layers.base import arguments_of
from keras_transformer.layers.block import Block
from keras_transformer.layers.bucketed_positions import BucketedPositions
from keras_transformer.layers.decoder_layer import DecoderLayer
from keras_transformer.layers.dropout import ReplicaDropout
from keras_transformer.layers.encoder_layer import EncoderLayer
from keras_transformer.layers.learned_positional_encoding import LearnedPositionalEncoding
from keras_transformer.layers.norms import norm_for
from keras_transformer.layers.options import LayerOptions, options_for
from keras_transformer.layers.positional_encoding import PositionalEncoding
from keras_transformer.layers.relative_positions import RELATIVE_POSITIONS
from keras_transformer.layers.sublayers import (
    HasSublayers,
    apply_sublayer_changes,
    lora_layers,
    named_sublayers,
    sublayer_changes,
)
from keras_transformer.models.options import StackOptions
from keras_transformer.models.stack import Stack
from keras_transformer_runtime.errors import InputError, check_at_least, check_number
from keras_transformer_runtime.options import pop_group


class StackModel(HasSublayers, keras.Model):
    """Subclasses set their own arguments, then build at once: no weight depends on the input."""

    input_names: tuple[str, ...] = ("token_ids",)

    def __init__(self, vocabulary_size: int, **kwargs: Any) -> None:
        groups = [pop_group(group, kwargs) for group in (StackOptions, LayerOptions)]
        super().__init__(**kwargs)
        check_at_least(1, vocabulary_size=vocabulary_size)
        self.vocabulary_size = vocabulary_size
        self._keep(*groups)
        self._check_ids(pad_token_id=self.pad_token_id)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self._add_sublayers()

    def enable_lora(self, rank: int, alpha: float | None = None) -> None:
        """Freezes every weight, and gives each projection that was trainable a low-rank update.

        Saving and exporting merge the updates in. A compiled model gets a fresh optimizer.
        """
        check_at_least(1, rank=rank)
        if lora_layers(self):
            raise InputError("This model has LoRA already.")
        compiled = self.get_compile_config()
        for weight in self.weights:
            weight.trainable = False
        for _, layer in named_sublayers(self):
            if layer.trainable and isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense):
                layer.enable_lora(rank, alpha)
        if compiled:
            self.compile(**keras.saving.deserialize_keras_object(compiled))

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `export`. By default it takes int32 ids of any batch size and length."""
        specs = {
            name: keras.InputSpec("int32", (None, None), name=name) for name in self.input_names
        }
        signature = input_signature or [specs if len(specs) > 1 else specs["token_ids"]]
        super().export(filepath, format, verbose, signature, **kwargs)

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        return layer_call  # Each layer does it for itself, which is what saves memory.

    def get_config(self) -> dict[str, Any]:
        return keras.Layer.get_config(self) | arguments_of(self) | sublayer_changes(self)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "StackModel":
        model = cls(**{name: value for name, value in config.items() if name != "sublayers"})
        apply_sublayer_changes(model, config.get("sublayers"))
        return model

    def get_compile_config(self) -> dict[str, Any]:
        # LoRA is stored merged, and its optimizer would fit nothing in the loaded model.
        return {} if lora_layers(self) else super().get_compile_config()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            self.optimizer.build(self.trainable_variables)

    def _add_sublayers(self) -> None:
        """Checkpoints hold weights and dropout seeds in the order in which this makes them."""
        raise NotImplementedError

    def _keep(self, *groups: Any) -> None:
        for group in groups:
            for name, value in vars(group).items():
                setattr(self, name, value)

    def _check_ids(self, **ids: int | None) -> None:
        check_at_least(0, **ids)
        check_number(0, below=self.vocabulary_size, **ids)

    def _add_embedding(self, tie_weights: bool = True) -> None:
        initializer = keras.initializers.RandomNormal(stddev=self.hidden_dim**-0.5)
        with keras.RematScope(None):  # It would save nothing, and JAX would trace `reverse`.
            embedding = keras.layers.ReversibleEmbedding(
                self.vocabulary_size,
                self.hidden_dim,
                tie_weights,
                embeddings_initializer=initializer,
                dtype=self.dtype_policy,
                name="token_embedding",
            )
        self._add("token_embedding", embedding, (None, None))

    def _add_side(self, side: str, depth: int, *memory_shape: tuple, **changes: Any) -> None:
        """The layers of the "encoder" or the "decoder", under attributes that start so."""
        shape = (None, None, self.hidden_dim)
        named = {"dtype": self.dtype_policy, "name": f"{side}_positions"}
        if self.positions == "learned":
            self._add(
                f"{side}_positions", LearnedPositionalEncoding(self.max_length, **named), shape
            )
        elif self.positions == "bucketed":
            sizes = (self.num_heads, self.num_buckets, self.max_bucket_distance)
            bias = BucketedPositions(*sizes, side == "decoder", dtype="float32", name=named["name"])
            self._add(f"{side}_positions", bias, (None, None))
        else:
            sinusoids = PositionalEncoding(**named) if self.positions == "sinusoidal" else None
            self._add(f"{side}_positions", sinusoids, shape)
        self._add_norm(f"{side}_embedding_norm", self.normalize_embeddings)

        kind = EncoderLayer if side == "encoder" else DecoderLayer
        sizes = (self.intermediate_dim, self.num_heads, self.dropout)
        options = options_for(Block, self) | changes
        options["positions"] = self.positions if self.positions in RELATIVE_POSITIONS else None
        layers = (kind(*sizes, **options, name=f"{side}_{index}") for index in range(depth))
        self._add(f"{side}_layers", list(layers), shape, *memory_shape)
        self._add_norm(f"{side}_norm", self.normalize_first)

    def _add_norm(self, name: str, wanted: bool) -> None:
        self._add(name, norm_for(self, name) if wanted else None, (None, None, self.hidden_dim))

    def _add_dropout(self) -> None:
        dropout = ReplicaDropout(self.dropout, dtype=self.dtype_policy, name="dropout")
        self._add("embedding_dropout", dropout, (None, None, self.hidden_dim))

    def _stack(self, side: str, segment_embedding: Any = None) -> Stack:
        positions, bucketed = getattr(self, f"{side}_positions"), self.positions == "bucketed"
        return Stack(
            token_embedding=self.token_embedding,
            embedding_scale=self.hidden_dim**0.5 if self.scale_embeddings else 1.0,
            segment_embedding=segment_embedding,
            positions=None if bucketed else positions,
            embedding_norm=getattr(self, f"{side}_embedding_norm"),
            dropout=self.embedding_dropout,
            position_bias=positions if bucketed else None,
            layers=getattr(self, f"{side}_layers"),
            norm=getattr(self, f"{side}_norm"),
            max_length=self.max_length if self.positions == "learned" else None,
        )
