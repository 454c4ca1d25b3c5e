"""A `MaskedLanguageModel`, which scores its guesses."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.data.shapes import BatchShape
from keras_transformer.models.masked_language_model import MaskedLanguageModel
from keras_transformer.optimization.loss import smoothed_cross_entropy
from keras_transformer.tasks.encoder.keras_engine import KerasEncoder
from keras_transformer.tasks.encoder.task import BATCH_TOKENS, checked_outputs
from keras_transformer.tasks.masked.data import MaskedRow, masked_batch

_INPUTS = {"token_ids": "int32", "padding_mask": "bool", "mask_positions": "int32"}


class KerasMaskedEncoder(KerasEncoder):
    model_type = MaskedLanguageModel

    def sums(self, rows: Sequence[MaskedRow]) -> np.ndarray:
        """(3,): the loss of all hidden tokens, how many are guessed, and how many there are."""

        def forward(*tensors: Tensor) -> Tensor:
            *inputs, targets = tensors
            logits = self.model(dict(zip(_INPUTS, inputs, strict=True)), training=False)
            losses = smoothed_cross_entropy(logits, ops.maximum(targets, 0), 0.0)
            is_right = ops.equal(ops.cast(ops.argmax(logits, axis=-1), "int32"), targets)
            terms = ops.stack([losses, ops.cast(is_right, "float32"), ops.ones_like(losses)], 2)
            return ops.sum(ops.where(ops.expand_dims(targets >= 0, 2), terms, 0.0), axis=1)

        program = self._runner.program("sums", forward, (*_INPUTS.values(), "int32"))

        def of_batch(indices: np.ndarray, shape: BatchShape) -> np.ndarray:
            chosen = [rows[index] for index in indices]
            inputs, targets = masked_batch(chosen, self.tokenizer.special_ids.pad, shape)
            return checked_outputs(program(*map(inputs.get, _INPUTS), targets)[: len(indices)])

        sums = self._runner.map_rows(of_batch, [len(row.ids) for row in rows], BATCH_TOKENS)
        return np.sum(sums, axis=0, dtype="float64")
