"""An encoder with the head of its pre-training. It is for adapting one, and answers nothing."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.errors import InputError, check_at_least
from keras_transformer.files import PathLike
from keras_transformer.options.groups import given_options
from keras_transformer.options.training import USUAL_MAX_LENGTH
from keras_transformer.tasks.encoder.task import EncoderTask
from keras_transformer.tasks.folder import ONLY_A_START, settings_path
from keras_transformer.tasks.masked.data import (
    MaskedPreprocessor,
    mask_id_of,
    special_ids_of,
    stretches_of,
)
from keras_transformer.tasks.task import DType, EvaluationFiles, Parts, Task
from keras_transformer.tasks.texts import strings
from keras_transformer.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from keras_transformer.models.masked_language_model import MaskedLanguageModel

_CHECKPOINT_FILES = ("config.json", "adapter_config.json")


@dataclasses.dataclass(frozen=True)
class MaskedLoss:
    """How well a model guesses hidden tokens. It compares only under one tokenizer and length."""

    loss: float  # In nats a hidden token
    accuracy: float  # The share of them that it guesses
    tokens: int  # How many were hidden

    def __str__(self) -> str:
        return (
            f"loss {self.loss:.4f}, accuracy {self.accuracy:.2%}, over {self.tokens} hidden tokens"
        )

    def report(self) -> str:
        """What the command `evaluate` prints."""
        return f"Overall: {self}"


class MaskedEncoder(EncoderTask["MaskedLanguageModel"]):
    """What `train` with `task="masked"` adapts to a text. Its folder starts any encoder's task.

    The examples of its `dataset` are texts, in which each epoch hides other tokens.

    Args:
        model: A `MaskedLanguageModel`. Its weights are used as they are at each call.
        tokenizer: The tokenizer that it was trained with, which must have a mask token.
        max_length: The most tokens that it reads at once. By default at most 512.

    Attributes:
        mask_id: The id of the mask token.
        special_ids: Those that are never hidden. Both are as `mask_tokens` takes them.
    """

    name = "masked"
    parts = Parts(
        keras_engine=f"{__package__}.keras_engine:KerasMaskedEncoder",
        trainer=f"{__package__}.trainer:MaskedTrainer",
    )

    def __init__(
        self, model: "MaskedLanguageModel", tokenizer: Vocabulary, *, max_length: int | None = None
    ) -> None:
        super().__init__(model, tokenizer, max_length=max_length)
        self.mask_id = mask_id_of(tokenizer)
        self.special_ids = sorted(special_ids_of(self._engine.tokenizer))

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, *, revision: str | None = None) -> Self:
        """Imports BERT or a relative, with the head of its pre-training.

        Args:
            name_or_folder: A name on the Hugging Face Hub, or a folder of `save_pretrained`.
            revision: A branch, tag or commit on the Hub.
        """
        return cls._imported(name_or_folder, revision)

    def evaluate(self, texts: Iterable[str], *, max_length: int | None = None) -> MaskedLoss:
        """Hides 15% of the tokens, the same ones at each call, and scores the model's guesses.

        Args:
            texts: Documents of any length, or a `Corpus` of plain text.
            max_length: They are read in windows of at most so many tokens; by default 256.
        """
        check_at_least(2, max_length=max_length)
        preprocessor, sums = self._preprocessor(max_length or USUAL_MAX_LENGTH), np.zeros(3)
        remaining = stretches_of(
            texts if isinstance(texts, BaseCorpus) else strings("texts", texts)
        )
        while chunk := list(itertools.islice(remaining, preprocessor.examples_at_once)):
            if rows := [row for row in preprocessor.rows(chunk) if len(row[0])]:
                sums += self._engine.sums(preprocessor.fixed(rows))
        loss, right, count = sums.tolist()
        if not count:
            raise InputError("There is no text to evaluate.")
        return MaskedLoss(loss / count, right / count, round(count))

    def describe(self) -> str:
        return "It is a start for training. To adapt it to your text, give it to train --init-from."

    @classmethod
    def _open_parent(cls, name: str, dtype: DType) -> Task[Any]:
        """Also a checkpoint, since a plain `import` would leave its head behind."""
        path = Path(name)
        has_config = any((path / each).is_file() for each in _CHECKPOINT_FILES)
        if settings_path(path) or (path.exists() and not has_config):
            return super()._open_parent(name, dtype)
        from keras_transformer.tasks.masked.importing import open_checkpoint

        return open_checkpoint(name)

    @classmethod
    def _read_evaluation_files(cls, files: EvaluationFiles) -> list[Any]:
        from keras_transformer.tasks.corpus import Corpus

        if files.only("text"):
            return [Corpus.from_text(files.text, encoding=files.reading["encoding"])]
        if not files.only("table"):
            raise InputError("Give either plain `text`, or a `table` of texts.")
        columns = given_options({"columns": files.columns})
        return [Corpus.from_chats(files.table, **columns, **files.reading)]

    def _preprocessor(self, max_length: int) -> MaskedPreprocessor:
        return MaskedPreprocessor(self.tokenizer, min(max_length, self.max_length))

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {ONLY_A_START: True}
