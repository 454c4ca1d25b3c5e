"""An encoder with a head, as a Keras model."""

from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.data.shapes import BatchShape
from keras_transformer.errors import InputError
from keras_transformer.models.classifiers import SequenceClassifier, TokenClassifier
from keras_transformer.models.embedding_model import EmbeddingModel
from keras_transformer.tasks.encoder.data import encoder_inputs
from keras_transformer.tasks.encoder.task import BATCH_TOKENS, checked_outputs
from keras_transformer.tasks.keras_engine import KerasEngine, Runner
from keras_transformer.tokenizers.vocabulary import Vocabulary

_INPUTS = {"token_ids": "int32", "padding_mask": "bool", "segment_ids": "int32"}


class KerasEncoder(KerasEngine[Any]):
    def __init__(self, model: Any, tokenizer: Vocabulary) -> None:
        super().__init__(model, tokenizer)
        if tokenizer.vocabulary_size > model.encoder.vocabulary_size:
            raise InputError(
                f"`tokenizer` has {tokenizer.vocabulary_size} pieces, "
                f"but `model` has a vocabulary of {model.encoder.vocabulary_size}."
            )
        self.positions = model.encoder.encoder_stack.max_length
        self._runner = Runner(model, self.positions)

    def run(
        self, ids: list[list[int]], segments: list[list[int]], unpooled: int = 0
    ) -> list[np.ndarray]:
        dtypes = _INPUTS | ({"pooling_mask": "bool"} if unpooled else {})

        def forward(*tensors: Tensor) -> Tensor:
            return self.model(dict(zip(dtypes, tensors, strict=True)), training=False)

        program = self._runner.program(tuple(dtypes), forward, tuple(dtypes.values()))

        def of_batch(indices: np.ndarray, shape: BatchShape) -> np.ndarray:
            rows = [ids[i] for i in indices], [segments[i] for i in indices]
            inputs = encoder_inputs(*rows, self.tokenizer.special_ids.pad, shape)
            if unpooled:
                inputs["pooling_mask"] = np.tile(np.arange(shape[1]) >= unpooled, (shape[0], 1))
            return checked_outputs(program(*(inputs[name] for name in dtypes))[: len(indices)])

        return self._runner.map_rows(of_batch, [len(row) or 1 for row in ids], BATCH_TOKENS)


class _KerasLabeller(KerasEncoder):
    @property
    def labels(self) -> list[str]:
        return self.model.labels

    @property
    def problem_type(self) -> str:
        return self.model.problem_type

    @property
    def output_dim(self) -> int:
        return len(self.labels)

    def has_output_bias(self) -> bool:
        bias = self.model.output_dense.bias
        return bias is None or bool(ops.convert_to_numpy(bias).any())


class KerasClassifier(_KerasLabeller):
    model_type = SequenceClassifier


class KerasTagger(_KerasLabeller):
    model_type = TokenClassifier


class KerasEmbedder(KerasEncoder):
    model_type = EmbeddingModel

    @property
    def output_dim(self) -> int:
        return self.model.output_dim
