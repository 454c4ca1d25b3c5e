"""Logits for labels: for a whole text or image, or for each token."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.tensors import activate
from keras_transformer.errors import InputError, check_at_least, check_choice, check_number
from keras_transformer.layers.activations import activation_of
from keras_transformer.layers.base import KerasOptions, arguments_of, register
from keras_transformer.layers.pooling import POOLINGS
from keras_transformer.layers.residual import LayerNorm, ReplicaDropout
from keras_transformer.layers.sublayers import built
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.fitting import CompileOptions
from keras_transformer.models.headed_model import FINE_TUNING_RATE, HeadedModel
from keras_transformer.optimization.adam import FusedAdam
from keras_transformer.optimization.objective import OBJECTIVES


class LabelModel(HeadedModel):
    """Base of both classifiers, whose head is output(dropout(norm(activation(hidden(x)))))."""

    problem_type = "single_label"

    def __init__(
        self,
        encoder: EncoderModel,
        labels: int | Sequence[str],
        *,
        head_activation: str | None = None,
        head_norm: bool = False,
        head_bias: bool = True,
        head_dropout: float = 0.1,
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        """Puts a new head on the encoder.

        Args:
            encoder: An `EncoderModel` or an `ImageEncoder`, which is shared and not copied.
            labels: The name of each logit, or their number.
            head_activation: With one, a hidden layer as wide as the encoder comes first, such as
                BERT's pooler with "tanh".
            head_norm: Put a layer norm before the last layer, as ModernBERT does.
            head_bias: Whether the hidden layer and that norm have biases.
            head_dropout: The dropout rate before the last layer.
        """
        super().__init__(encoder, **kwargs)
        check_number(0, below=1, head_dropout=head_dropout)
        self._labels = _names_of(labels)
        self.head_activation = head_activation
        self.head_norm = head_norm
        self.head_bias = head_bias
        self.head_dropout = head_dropout
        self.build()

    @property
    def labels(self) -> list[str]:
        return list(self._labels)

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        width, epsilon = self.encoder.hidden_dim, self.encoder.layer_norm_epsilon
        if self.head_activation:
            self._activation = activation_of(self.head_activation)
            hidden = keras.layers.Dense(width, None, self.head_bias, dtype="float32", name="hidden")
            self.hidden_dense = built(self, hidden, (None, width))
        if self.head_norm:
            norm = LayerNorm(epsilon, self.head_bias, dtype="float32", name="hidden_norm")
            self.hidden_norm = built(self, norm, (None, width))
        self.output_dropout = ReplicaDropout(self.head_dropout, dtype="float32", name="dropout")
        small = keras.initializers.RandomNormal(stddev=0.02)  # All labels start about as likely.
        output = keras.layers.Dense(
            len(self._labels), kernel_initializer=small, dtype="float32", name="logits"
        )
        self.output_dense = built(self, output, (None, width))

    def _logits(self, x: Tensor, training: bool | None) -> Tensor:
        if self.head_activation:
            x = activate(self._activation, self.hidden_dense(x))
        if self.head_norm:
            x = self.hidden_norm(x, training=training)
        return self.output_dense(self.output_dropout(x, training=training))

    def with_labels(self, labels: int | Sequence[str], problem_type: str | None = None) -> Self:
        """A model for other labels: the same encoder, a copy of any hidden layer, new logits."""
        arguments: dict[str, Any] = arguments_of(self) | {"encoder": self.encoder, "labels": labels}
        if problem_type not in (None, "single_label") or "problem_type" in arguments:
            arguments["problem_type"] = problem_type
        model = type(self)(**arguments)
        for name in ("hidden_dense", "hidden_norm"):
            if hasattr(self, name):
                getattr(model, name).set_weights(getattr(self, name).get_weights())
        return model

    def compile(  # type: ignore[override]
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        label_smoothing: float = 0.0,
        accumulation_steps: int = 1,
        **kwargs: Unpack[CompileOptions],
    ) -> None:
        """Keras's `compile`, with defaults for fine-tuning.

        Args:
            optimizer: Any Keras optimizer; by default Adam at a rate of 5e-5.
            loss: Leave it out for that of `problem_type`. A loss of your own gets logits.
            label_smoothing: The share of each target that is spread over all labels.
            accumulation_steps: Work through each batch in so many parts, to save memory.
        """
        optimizer = FusedAdam(FINE_TUNING_RATE) if optimizer is None else optimizer
        if loss is not None:
            ignored = {"label_smoothing": label_smoothing}
            return self._compile_own_loss(optimizer, loss, accumulation_steps, ignored, kwargs)
        objective = OBJECTIVES[self.problem_type](
            self,
            self._real_targets,
            len(self._labels),
            label_smoothing=label_smoothing,
            accumulation_steps=accumulation_steps,
        )
        return self._compile_objective(optimizer, objective, kwargs)

    def _id_count(self) -> int | None:
        return len(self._labels) if len(self._labels) > 1 else None

    def _example_targets(self) -> Tensor:
        if self.problem_type != "single_label":
            return ops.zeros((1, len(self._labels)))
        return ops.zeros((1, 1) if self.has_token_targets else (1,), "int32")


@register
class SequenceClassifier(LabelModel):
    """From an encoder's inputs to float32 (batch, labels) logits.

    >>> encoder = kt.EncoderModel(100, num_layers=1, hidden_dim=32, intermediate_dim=64)
    >>> tuple(kt.SequenceClassifier(encoder, ["good", "bad"])(np.array([[5, 6, 0]])).shape)
    (1, 2)
    """

    def __init__(
        self,
        encoder: EncoderModel,
        labels: int | Sequence[str],
        *,
        problem_type: str | None = None,
        pooling: str = "first",
        head_activation: str | None = None,
        head_norm: bool = False,
        head_bias: bool = True,
        head_dropout: float = 0.1,
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        """Puts a new head on the encoder. `TokenClassifier` explains the other arguments.

        Args:
            problem_type: "single_label", "multi_label" or "regression". By default it is the
                first, or with just one logit the last.
            pooling: How the states become one vector, as for `EmbeddingModel`.
        """
        super().__init__(
            encoder,
            labels,
            head_activation=head_activation,
            head_norm=head_norm,
            head_bias=head_bias,
            head_dropout=head_dropout,
            **kwargs,
        )
        usual = "regression" if len(self._labels) == 1 else "single_label"
        self.problem_type = problem_type or usual
        self.pooling = pooling
        check_choice("problem_type", self.problem_type, OBJECTIVES)
        check_choice("pooling", pooling, POOLINGS)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self._logits(self._pooled(inputs, [self.pooling], training), training)


@register
class TokenClassifier(LabelModel):
    """From an encoder's inputs to float32 (batch, length, labels) logits.

    >>> encoder = kt.EncoderModel(100, num_layers=1, hidden_dim=32, intermediate_dim=64)
    >>> tuple(kt.TokenClassifier(encoder, ["O", "B-PER", "I-PER"])(np.array([[5, 6]])).shape)
    (1, 2, 3)
    """

    has_token_targets = True

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self._logits(self.encoder(inputs, training=training), training)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        """Keras's mask of the logits, so that a loss of your own skips the padding."""
        return self.encoder.compute_mask(inputs)


def _names_of(labels: int | Sequence[str]) -> tuple[str, ...]:
    if isinstance(labels, int):
        check_at_least(1, labels=labels)
        return tuple(f"LABEL_{number}" for number in range(labels))
    if isinstance(labels, str | set) or not hasattr(labels, "__len__") or not len(labels):
        raise InputError(f"`labels` must be a list of names or a count, but is {labels!r:.80}.")
    return tuple(map(str, labels))
