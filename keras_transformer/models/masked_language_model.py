"""BERT's own objective (Devlin et al., 2019): guessing the tokens that were hidden."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.tensors import activate
from keras_transformer.errors import InputError
from keras_transformer.layers.activations import activation_of
from keras_transformer.layers.base import KerasOptions, register
from keras_transformer.layers.encoder_layer import rows_at
from keras_transformer.layers.masks import check_shape, id_matrix
from keras_transformer.layers.residual import LayerNorm
from keras_transformer.layers.sublayers import built
from keras_transformer.models.embeddings import OutputBias, OutputHead
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.fitting import CompileOptions
from keras_transformer.models.headed_model import FINE_TUNING_RATE, HeadedModel
from keras_transformer.models.stack_model import new_table
from keras_transformer.optimization.adam import FusedAdam
from keras_transformer.optimization.token_objective import TokenObjective

PLACES = "mask_positions"


@register
class MaskedLanguageModel(HeadedModel):
    """From an encoder's inputs to float32 (batch, length, vocabulary) logits.

    The targets are (batch, length) ids that are negative wherever no token is hidden, as
    `mask_tokens` makes them. The built-in loss runs the head at the hidden places alone.

    A dictionary of inputs may also have `mask_positions`, the (batch, n) columns to guess. The
    logits are then (batch, n, vocabulary) and the targets (batch, n). That spares the last layer
    its other rows, and it is the only way to spare the head under XLA.

    >>> encoder = kt.EncoderModel(100, num_layers=1, hidden_dim=32, intermediate_dim=64)
    >>> inputs = {"token_ids": np.array([[5, 4, 6]]), "mask_positions": np.array([[1]])}
    >>> tuple(kt.MaskedLanguageModel(encoder)(inputs).shape)
    (1, 1, 100)
    """

    has_token_targets = True
    input_names = ("token_ids", PLACES)  # The targets follow the last one that is given.

    def __init__(
        self,
        encoder: EncoderModel,
        *,
        head_activation: str = "gelu",
        head_bias: bool | None = None,
        tie_embeddings: bool = True,
        use_output_bias: bool = True,
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        """Puts a new head on the encoder: norm(activation(hidden(x))) Eᵀ + bias.

        Args:
            encoder: An `EncoderModel`, which is shared and not copied.
            head_activation: That of the hidden layer, which is as wide as the encoder.
            head_bias: Whether the hidden layer and the norm have biases; by default as the encoder.
            tie_embeddings: Whether E is the encoder's table of tokens, or one of the head's own.
            use_output_bias: Whether each token has a bias.
        """
        super().__init__(encoder, **kwargs)
        if not hasattr(encoder, "token_embedding"):
            raise InputError(f"`encoder` must read tokens, but is a {type(encoder).__name__}.")
        self.head_activation = head_activation
        self.head_bias = encoder.use_bias if head_bias is None else head_bias
        self.tie_embeddings = tie_embeddings
        self.use_output_bias = use_output_bias
        self.build()

    @property
    def vocabulary_size(self) -> int:
        return self.encoder.vocabulary_size

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        width, epsilon = self.encoder.hidden_dim, self.encoder.layer_norm_epsilon
        self._activation = activation_of(self.head_activation)
        hidden = keras.layers.Dense(width, None, self.head_bias, dtype="float32", name="hidden")
        self.hidden_dense = built(self, hidden, (None, width))
        norm = LayerNorm(epsilon, self.head_bias, dtype="float32", name="hidden_norm")
        self.hidden_norm = built(self, norm, (None, width))
        self.output_embedding = self.output_bias = None
        if not self.tie_embeddings:
            table = new_table(self.encoder, "output_embedding")
            self.output_embedding = built(self, table, (None, None))
        if self.use_output_bias:
            bias = OutputBias(dtype="float32", name="output_bias")
            self.output_bias = built(self, bias, (None, None, self.vocabulary_size))

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self._head().logits(self._final_states(inputs, training))

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        """Keras's mask of the logits, so that a loss of your own skips the padding."""
        inputs, places = _split(inputs)
        mask = self.encoder.compute_mask(inputs)
        if mask is None or places is None:
            return mask
        places = ops.clip(places, 0, ops.shape(mask)[1] - 1)
        return rows_at(ops.logical_and(mask, places[:, :1] >= 0), places)  # With a row for each

    def hidden_states(self, inputs: Any) -> list[Tensor]:
        """Those of the encoder, at every place."""
        return super().hidden_states(_split(inputs)[0])

    def attention_scores(self, inputs: Any) -> dict[str, Tensor]:
        """Those of the encoder, at every place."""
        return super().attention_scores(_split(inputs)[0])

    def compile(  # type: ignore[override]
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        label_smoothing: float = 0.0,
        consistency_weight: float = 0.0,
        accumulation_steps: int = 1,
        **kwargs: Unpack[CompileOptions],
    ) -> None:
        """Keras's `compile`, with defaults for adapting a trained encoder.

        Args:
            optimizer: Any Keras optimizer; by default Adam at a rate of 5e-5.
            loss: Leave it out for the mean cross-entropy of the hidden tokens, which the next three
                arguments set as they do a `Transformer`'s. A loss of your own gets logits.
        """
        optimizer = FusedAdam(FINE_TUNING_RATE) if optimizer is None else optimizer
        options = {"label_smoothing": label_smoothing, "consistency_weight": consistency_weight}
        if loss is not None:
            return self._compile_own_loss(optimizer, loss, accumulation_steps, options, kwargs)
        is_observed = self._overrides("call") or self._takes_keras_step or self.activity_regularizer
        objective = TokenObjective(
            *(self, self._real_targets, None if is_observed else self._final_states, self._head()),
            label_smoothing=label_smoothing,
            consistency_weight=consistency_weight,
            accumulation_steps=accumulation_steps,
        )
        return self._compile_objective(optimizer, objective, kwargs)

    def _final_states(self, inputs: Any, training: bool | None) -> Tensor:
        """`call` without the head: (batch, length or n, width)."""
        inputs, places = _split(inputs)
        if places is None:
            return self.encoder(inputs, training=training)
        # A graph cannot refuse a column that is not there, and XLA would take another.
        inside = ops.clip(places, 0, ops.shape(ops.convert_to_tensor(inputs["token_ids"]))[1] - 1)
        states = self._states_at(inputs, inside, training)
        factor = ops.where(ops.equal(places, inside), 1.0, float("nan"))
        return states * ops.cast(ops.expand_dims(factor, 2), states.dtype)

    def _head(self) -> "_Head":
        table = self.encoder.token_embedding if self.tie_embeddings else self.output_embedding
        return _Head(self._transformed, OutputHead(table, self.output_bias, 1.0))

    def _transformed(self, states: Tensor) -> Tensor:
        x = activate(self._activation, self.hidden_dense(states))
        return ops.cast(self.hidden_norm(x), self.encoder.compute_dtype)

    def _input_mask(self, inputs: Any) -> Tensor | None:
        return self.compute_mask(inputs)

    def _real_targets(self, inputs: Any, targets: Tensor) -> Tensor:
        """As in the other models of text, the id of padding is never a target."""
        real, pad = super()._real_targets(inputs, targets), self.encoder.pad_token_id
        if pad is None or len(targets.shape) != 2:
            return real
        return ops.logical_and(real, ops.not_equal(targets, pad))

    def _id_count(self) -> int:
        return self.vocabulary_size

    def _example_targets(self) -> Tensor:
        return ops.ones((1, 1), "int32")


@dataclasses.dataclass(frozen=True)
class _Head:
    """An `OutputHead` with a layer before it. The built-in loss hands it only rows that count."""

    transform: Callable[[Tensor], Tensor]
    output: OutputHead

    def logits(self, states: Tensor) -> Tensor:
        return self.output.logits(self.transform(states))

    def factors(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.output.factors(self.transform(states))


def _split(inputs: Any) -> tuple[Any, Tensor | None]:
    """The encoder's inputs, and any int32 (batch, n) places."""
    if not (isinstance(inputs, Mapping) and PLACES in inputs and "token_ids" in inputs):
        return inputs, None
    rest = {name: value for name, value in inputs.items() if name != PLACES}
    if inputs[PLACES] is None:
        return rest, None
    rows, length = id_matrix("token_ids", rest["token_ids"]).shape
    places = id_matrix(PLACES, inputs[PLACES], length if isinstance(length, int) else None)
    check_shape(PLACES, places, {"batch": rows, "n": None}, broadcast=())
    return rest, places
