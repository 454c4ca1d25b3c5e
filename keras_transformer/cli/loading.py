"""Loading the library for a command, with the settings that TensorFlow reads as it starts.

The library itself must not change its user's environment.
"""

import os
import sys
from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.machine import tune_for_cpu
from keras_transformer.tasks.folder import UNTRAINED, is_ctranslate2, saved_model_in
from keras_transformer.tasks.task import find_stored, load
from keras_transformer.waiting import waiting


def load_keras(*, trains: bool = False, allows_lanes: bool = True) -> None:
    """Call it before using the library. A program that has loaded Keras keeps its settings."""
    if "keras" in sys.modules:
        return
    tune_for_cpu(trains=trains, lanes=allows_lanes)
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    screen = os.dup(2)
    try:  # Some start-up lines are written before TensorFlow reads its log level.
        if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0":
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with waiting("Loading Keras"):
            import keras  # noqa: F401
    finally:
        os.dup2(screen, 2)


def open_task(folder: Path, task: str | None = None, *, allows_lanes: bool = True) -> Any:
    """Of a model folder or an export, to be run. With a `task`, any other is refused."""
    if is_ctranslate2(folder):
        _bar_converters()
    elif saved_model_in(folder):  # Even to tell its task may take TensorFlow.
        load_keras(allows_lanes=allows_lanes)
    if find_stored(folder, task).settings.get(UNTRAINED):
        raise InputError(
            f"The head of {folder} is new, so its answers would be random. Train it first: "
            f"keras-transformer train --init-from {folder} --table FILE --output RUN"
        )
    if not is_ctranslate2(folder):
        load_keras(allows_lanes=allows_lanes)
    with waiting(f"Loading the model in {folder}"):
        return load(folder)


def _bar_converters() -> None:
    """Those of CTranslate2 would load PyTorch and Transformers, slowly."""
    for name in ("torch", "transformers") if "keras" not in sys.modules else ():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
