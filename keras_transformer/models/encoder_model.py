"""The encoder alone, as in BERT."""

from typing import Any

import keras

from keras_transformer.backend import Tensor
from keras_transformer.layers.base import register
from keras_transformer.layers.options import LayerOptions
from keras_transformer.models.options import StackOptions
from keras_transformer.models.stack_model import StackModel
from keras_transformer.models.tokens import named_inputs, read_tokens
from keras_transformer_runtime.errors import check_at_least
from keras_transformer_runtime.options import takes


@register
class EncoderModel(StackModel):
    """From (batch, length) ids to (batch, length, hidden_dim) states, for a head of your own.

    Call it with the ids, or with a dictionary of "token_ids" and any of "padding_mask" (True at
    real tokens), "segment_ids", and "position_ids", in which each 0 starts a packed sequence.

    >>> model = kt.EncoderModel(100, num_layers=2, hidden_dim=32, intermediate_dim=64)
    >>> tuple(model(np.array([[5, 6, 0]])).shape)
    (1, 3, 32)
    """

    @takes(LayerOptions)
    @takes(StackOptions)
    def __init__(self, vocabulary_size: int, *, num_segments: int = 2, **kwargs: Any) -> None:
        """Makes the model and its weights.

        Args:
            vocabulary_size: The number of tokens.
            num_segments: How many segments have an embedding. Tokens are in segment 0 by default.
        """
        super().__init__(vocabulary_size, **kwargs)
        check_at_least(1, num_segments=num_segments)
        self.num_segments = num_segments
        self.build()

    def _add_sublayers(self) -> None:
        self._add_embedding()
        segments = keras.layers.Embedding(
            self.num_segments, self.hidden_dim, dtype=self.dtype_policy, name="segment_embedding"
        )
        self._add("segment_embedding", segments, (None, None))
        self._add_side("encoder", self.num_layers)
        self._add_dropout()
        self.encoder_stack = self._stack("encoder", segments)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self.encoder_stack(
            read_tokens(self._named(inputs), "", self.pad_token_id), training
        )[0]

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        """Keras's mask of the states, so that a pooling layer after them skips the padding."""
        return read_tokens(self._named(inputs), "", self.pad_token_id).mask

    def _named(self, inputs: Any) -> Any:
        return named_inputs(
            inputs, self.input_names, ("padding_mask", "segment_ids", "position_ids")
        )
