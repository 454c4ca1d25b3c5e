"""What the tasks of an encoder share: an encoder with a head, run on text."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_transformer.errors import InputError, TruncationWarning, check_at_least
from keras_transformer.files import PathLike
from keras_transformer.tasks.engine import SavedModelEngine
from keras_transformer.tasks.folder import UNTRAINED
from keras_transformer.tasks.task import Model, Task
from keras_transformer.tokenizers.vocabulary import Vocabulary

ENCODER = __package__  # Where the engines of all three are
BATCH_TOKENS = 512
_USUAL_MAX_LENGTH = 512
_TEXTS_AT_ONCE = 8192  # This bounds the memory for their tokens.


class EncoderTask(Task[Model]):
    """`max_length` is the most tokens that the model reads at once, special ones included.

    Its engine has `positions`, `labels`, `problem_type` and `output_dim`. Unless it is a
    SavedModel, `run(ids, segments, unpooled)` gives the model's output for each row of ids.
    """

    _has_new_head = False
    _as_opened: dict[str, Any]  # The arguments that `load` found

    def __init__(
        self, model: Model, tokenizer: Vocabulary, *, max_length: int | None = None
    ) -> None:
        super().__init__(model, tokenizer)
        check_at_least(8, max_length=max_length)
        positions = self._engine.positions
        if max_length and positions and max_length > positions:
            raise InputError(
                f"`max_length` is {max_length}, but `model` has {positions} positions."
            )
        self.max_length = max_length or min(positions or _USUAL_MAX_LENGTH, _USUAL_MAX_LENGTH)

    def _loaded(self, settings: dict[str, Any]) -> None:
        self._as_opened = self._arguments()
        self._has_new_head = bool(settings.get(UNTRAINED))

    @classmethod
    def _imported(
        cls,
        name: PathLike,
        revision: str | None,
        labels: Sequence[str] | None = None,
        problem_type: str | None = None,
    ) -> Self:
        from keras_transformer.tasks.encoder.importing import import_encoder

        found = import_encoder(cls.name, name, revision, labels, problem_type)
        task = cls(found.model, found.tokenizer, **found.arguments)
        task.origin, task.checkpoint_config = found.origin, found.config
        task._has_new_head = labels is not None
        return task

    @property
    def _is_served(self) -> bool:
        return isinstance(self._engine, SavedModelEngine)

    @property
    def _is_untrained(self) -> bool:
        """A new head's bias starts at zero, and no step of training leaves it there."""
        return self._has_new_head and (self._engine.is_export or not self._engine.has_output_bias())

    def _arguments(self) -> dict[str, Any]:
        return {"max_length": self.max_length}

    def _settings(self) -> dict[str, Any]:
        return {"arguments": self._arguments()} | ({UNTRAINED: True} if self._is_untrained else {})

    def _outputs(self, texts: list[str], pairs: list[str] | None, unpooled: int = 0) -> np.ndarray:
        """(texts, output_dim). The first `unpooled` tokens of each are read, but not pooled."""
        outputs, is_cut = np.empty((len(texts), self._engine.output_dim), "float32"), []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = slice(start, start + _TEXTS_AT_ONCE)
            sides = texts[part], pairs and pairs[part]
            rows = self.tokenizer.tokenize(*sides, max_length=self.max_length)
            ids, segments = [row.ids for row in rows], [row.segments for row in rows]
            outputs[part] = self._engine.run(ids, segments, unpooled)
            is_cut += [row.truncated for row in rows]
        self._warn_of_cuts(texts, is_cut)
        return outputs

    def _served(self, signature: str = "serving_default", **inputs: Any) -> dict[str, np.ndarray]:
        """The outputs of a SavedModel, whose graph has the settings that it was exported with."""
        for name, value in self._arguments().items():
            if value != self._as_opened[name]:
                raise self._engine.refusal(f"take another `{name}` than it was exported with")
        outputs = self._engine.answers(signature, **inputs)
        self._warn_of_cuts(inputs["text"], outputs.get("truncated", ()))
        return outputs

    def _warn_of_cuts(self, texts: list[str], is_cut: Any) -> None:
        if rows := np.flatnonzero(is_cut).tolist():
            is_known = not self._is_served or self._engine.knows_settings
            limit = f"{self.max_length} tokens" if is_known else "the model's limit"
            message = (
                f"Texts of more than {limit} are cut. The first of them starts with "
                f"{texts[rows[0]][:40]!r}."
            )
            warnings.warn(TruncationWarning(message, rows), stacklevel=5)


def checked_outputs(outputs: np.ndarray) -> np.ndarray:
    if np.isnan(outputs).any():
        raise InputError(
            "The model gives NaN. If it runs in float16, use bfloat16 or float32. "
            "Otherwise its weights are damaged, or its training diverged."
        )
    return outputs


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
