"""Finding the head with which a run's parent was pre-trained."""

from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.models.masked_language_model import MaskedLanguageModel
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.family import MASKED
from keras_transformer.pretrained.masked_head import has_masked_head, with_masked_head
from keras_transformer.tasks.encoder.task import EncoderTask
from keras_transformer.tasks.task import task_class

_CLASSES_WITH_THE_HEAD = ("ForMaskedLM", "ForPreTraining")


def open_checkpoint(name: str) -> EncoderTask[Any]:
    """With its head or, if it has none, as the embedder that any encoder can be."""
    checkpoint = Checkpoint(name)
    kind: Any = task_class(MASKED if has_masked_head(checkpoint) else "embed")
    return kind.from_pretrained(name, revision=checkpoint.revision)


def with_head_of_origin(parent: EncoderTask[Any]) -> MaskedLanguageModel | None:
    """A parent's encoder under the head that its import left behind, if it left one.

    Raises:
        InputError: That checkpoint is gone, or is now another.
    """
    origin, config = parent.origin or {}, parent.checkpoint_config or {}
    classes = str(config.get("architectures"))
    if not (origin.get("name") and any(end in classes for end in _CLASSES_WITH_THE_HEAD)):
        return None
    name, revision = str(origin["name"]), origin.get("revision")
    if not revision and not Path(name).is_dir():  # The Hub must not be asked for a folder's name.
        raise InputError(f"There is no longer a folder {name!r:.200}.")
    checkpoint = Checkpoint(name, revision)
    if checkpoint.config != config:
        raise InputError(f"{name!r:.200} now has another config.")
    if not has_masked_head(checkpoint):
        return None
    return with_masked_head(parent.model.encoder, checkpoint)
