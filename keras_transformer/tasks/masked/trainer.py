"""Adapting an encoder to plain text, with the objective of its pre-training."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.data.preprocessor import Example
from keras_transformer.errors import InputError
from keras_transformer.models.copies import copy_weights
from keras_transformer.models.masked_language_model import MaskedLanguageModel
from keras_transformer.options.training import paths_of
from keras_transformer.pretrained.masked_head import new_masked_head
from keras_transformer.pretrained.repository import printable
from keras_transformer.tasks.corpus import Corpus
from keras_transformer.tasks.encoder.trainer import FineTuningTrainer
from keras_transformer.tasks.masked.data import MaskedPreprocessor, in_stretches, special_ids_of
from keras_transformer.tasks.masked.importing import with_head_of_origin
from keras_transformer.tasks.masked.masked_encoder import MaskedEncoder, MaskedLoss
from keras_transformer.tasks.trainer import Plan, Text, Validator
from keras_transformer.tokenizers.vocabulary import Vocabulary

_COUNTED_TOKENS = 10**7  # Of each corpus. They tell well enough how common each token is.


class MaskedValidator(Validator):
    """Each model guesses the same hidden tokens."""

    ranking = {"loss": -1}

    def __init__(self, examples: list[Example], preprocessor: MaskedPreprocessor) -> None:
        if not any(len(ids) for each in examples for (ids,) in preprocessor.rows([each])):
            raise InputError("The validation text has no token to guess.")
        self.examples, self.max_length = examples, preprocessor.max_length
        self.method = f"windows of {self.max_length}"

    def evaluate(self, task: MaskedEncoder) -> MaskedLoss:
        corpus = BaseCorpus("the validation text", lambda: iter(self.examples), ())
        return task.evaluate(corpus, max_length=self.max_length)

    def describe(self, result: MaskedLoss) -> str:
        return str(result)


class MaskedTrainer(FineTuningTrainer):
    """The head is the parent's, or that of the checkpoint that the parent came from, or new."""

    task_type = MaskedEncoder
    options = ("text", "valid_text", "validation_split", "label_smoothing")
    read_table = Corpus.from_chats
    usual_epochs = 3
    _trained: MaskedLanguageModel | None = None  # The parent's encoder under a trained head
    _counts: np.ndarray  # For a new head: how often each token comes

    def read(self) -> Text:
        config = self.config
        if not (config.text or config.table):
            raise InputError("Give the text: plain `text`, or a `table` of texts.")
        texts, valid_texts = (
            [Corpus.from_text(path, encoding=config.encoding) for path in paths_of(paths)]
            for paths in (config.text, config.valid_text)
        )
        tables, valid_tables = self._files()
        validation = list(map(in_stretches, valid_texts + valid_tables))
        examples = list(itertools.chain(*validation)) if validation else None
        return Text(list(map(in_stretches, texts + tables)), examples)

    def preprocessor(self, tokenizer: Vocabulary, max_length: int) -> MaskedPreprocessor:
        return MaskedPreprocessor(tokenizer, min(max_length, self.parent.max_length))

    def validator(self, plan: Plan, examples: list[Example], preprocessor: Any) -> MaskedValidator:
        return MaskedValidator(examples, preprocessor)

    def study(self, parts: Sequence[EncodedCorpus]) -> Iterator[str]:
        if isinstance(self.parent, MaskedEncoder):
            self._trained = self.parent.model
            return
        try:
            self._trained, reason = with_head_of_origin(self.parent), ""
        except InputError as error:
            reason = f" That of its checkpoint cannot be read. {error}"
        if not self._trained:
            tokenizer: Any = self.parent.tokenizer
            size = self.parent.model.encoder.vocabulary_size
            each = (np.bincount(a.token_ids[:_COUNTED_TOKENS], minlength=size) for a in parts)
            self._counts = functools.reduce(np.add, each)
            self._counts[list(special_ids_of(tokenizer))] = 0
        if self.is_new and self._trained and (origin := self.parent.origin):
            yield f"The head is that of {printable(origin['name'], 200)}, where the encoder began."
        elif self.is_new:
            yield (
                "The model has no head for masked tokens, so it gets a new one, which takes many "
                f"steps to learn.{reason}"
            )

    def model(self, tokenizer: Vocabulary, arguments: dict[str, Any]) -> MaskedLanguageModel:
        start = self._trained or self._with_new_head()
        model = MaskedLanguageModel.from_config(start.get_config() | arguments)
        copy_weights(start, model)
        return model

    def task(self, plan: Plan, model: Any, preprocessor: MaskedPreprocessor) -> MaskedEncoder:
        return MaskedEncoder(model, preprocessor.tokenizer, max_length=self.parent.max_length)

    def _with_new_head(self) -> MaskedLanguageModel:
        """It starts out knowing how common each token is, so the encoder need not learn that."""
        model = new_masked_head(self.parent.model.encoder)
        if model.output_bias:
            odds = np.log(self._counts + 0.5)
            model.output_bias.bias.assign((odds - odds.mean()).astype("float32"))
        return model

    def _classes_of(self, example: Example) -> tuple[()] | None:
        return () if example[0].strip() else None

    def _shown(self, example: Example) -> Example:
        return example[:1]
