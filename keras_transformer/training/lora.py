"""A run with LoRA. Its checkpoints lack the frozen weights, so `init_from` must keep them."""

from typing import Any

import keras

from keras_transformer.errors import InputError
from keras_transformer.models.copies import checksum_of
from keras_transformer.models.lora import chosen_projections, use_keras_lora
from keras_transformer.options.training import TrainingConfig
from keras_transformer.tasks.folder import RECORD_FILE, settings_path
from keras_transformer.tasks.task import Task
from keras_transformer.tasks.trainer import Trainer, body_of
from keras_transformer.training.folder import TrainingFolder

_BASE, _FOLDER = "base_checksum", "base_is_a_folder"  # Keys of the run's record
_ADVICE = (
    "Its checkpoints hold only what LoRA trains, so it needs the model that it began with. Name "
    "that with `init_from`, or choose another `output`, with `init_from` to start from this run's."
)


def check_base_is_there(config: TrainingConfig, folder: TrainingFolder) -> None:
    """Of a base that was a model folder. A task may also start from a checkpoint's name."""
    if folder.record.get(_FOLDER) and config.init_from and not settings_path(config.init_from):
        raise InputError(
            f"Cannot resume {folder.path}: there is no model in {config.init_from}. {_ADVICE}"
        )


def record_lora(config: TrainingConfig, parent: Task[Any] | None, folder: TrainingFolder) -> None:
    """Checks the options against the parent and, if the run resumes, both against its record."""
    targets = config.lora_targets
    if parent and config.lora_rank:
        body = body_of(parent.model)
        chosen_projections(body, targets, "lora_targets")
        if parent.origin and config.init_from and (config.init_from / RECORD_FILE).exists():
            # An earlier import has no checksum, by which to see that it was trained since.
            parent.origin = {"checksum": None} | parent.origin
        if not folder.record["has_keras_lora"]:
            folder.record[_FOLDER] = bool(config.init_from and settings_path(config.init_from))
            checksum = checksum_of(body.weights)
            if folder.record.setdefault(_BASE, checksum) != checksum:
                raise InputError(
                    f"Cannot resume {folder.path}: {config.init_from} has other weights than the "
                    f"run's base had. {_ADVICE}"
                )
    alpha = None if config.lora_alpha == config.lora_rank else config.lora_alpha
    names = targets and " ".join(sorted({targets} if isinstance(targets, str) else set(targets)))
    folder.require_same({"`lora_alpha`": alpha, "`lora_targets`": names})


def add_lora(model: keras.Model, trainer: Trainer, folder: TrainingFolder) -> None:
    config, parent = trainer.config, trainer.parent
    if not (parent and config.lora_rank):
        return
    # The family decides which projections share a factor, and an adapter's names.
    model.checkpoint_config = parent.model.checkpoint_config or parent.checkpoint_config
    model.enable_lora(config.lora_rank, config.lora_alpha, config.lora_targets)
    if folder.record["has_keras_lora"]:
        use_keras_lora(model)
