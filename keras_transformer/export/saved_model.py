"""A versioned SavedModel for TF Serving."""

import inspect
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from keras_transformer.backend.basics import BACKEND
from keras_transformer.backend.compiling import without_xla
from keras_transformer.errors import InputError, writing_to
from keras_transformer.export.probes import check_export, probe_texts
from keras_transformer.files import PathLike, draft_folder, flush_folder, local_path
from keras_transformer.options.groups import given_options
from keras_transformer.tasks.folder import EXTRAS, write_settings
from keras_transformer.tasks.task import (
    Task,
    as_exported,
    check_has_model,
    part_of,
    stored_settings,
)

if TYPE_CHECKING:
    from keras_transformer.export.serving_graph import Graph


def export_saved_model(
    translator: Task[Any] | keras.Model,
    folder: PathLike,
    *,
    example: Any = None,
    probes: Iterable[str] | None = None,
    **options: Any,
) -> Path:
    """Writes a task or any Keras model to `folder/<next version number>/`, and returns that.

    It has warm-up requests, and needs no XLA. A Keras model's `serving_default` signature takes its
    inputs and gives its outputs, by name. A task's takes `text`, a vector of strings, and gives the
    task's outputs and an `error` for each. The tokenizer is in the graph, and so is the search of a
    translator or a generator. What the graph cannot carry is refused.

    Args:
        translator: A `Translator` or another task, or a Keras model.
        folder: The folder of versions that TF Serving watches.
        example: A batch of a Keras model's inputs, to warm up with. Unless the model is Functional,
            the signature takes these inputs, with their dtypes.
        probes: Texts on which a task's export must give Python's answers, or it is not kept. By
            default three of ours; an empty list skips the check.
        **options: Search and text options, in place of a translator's or a generator's own.
            With `chat=False`, a generator gets no signatures for whole conversations.
    """
    if not isinstance(translator, Task | keras.Model):
        kind = type(translator).__name__
        raise InputError(f"This export takes a keras.Model or a task, but got a {kind}.")
    if BACKEND != "tensorflow":
        raise InputError(f"A SavedModel needs KERAS_BACKEND=tensorflow, but it is {BACKEND}.")
    folder, given = local_path(folder), given_options(options)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder.")
    if isinstance(translator, Task):
        if example is not None:
            raise InputError("`example` is for a Keras model. A task's SavedModel takes text.")
        return _export_task(translator, folder, probes, given)
    for name in given | given_options({"probes": probes}):
        raise InputError(
            f"`{name}` is an option of a task, which a bare {type(translator).__name__} is not. "
            "Export a Translator or a Generator."
        )
    from keras_transformer.export.model_serving import model_graph
    from keras_transformer.export.serving_graph import write_saved_model

    with without_xla():
        graph = model_graph(translator, example)
        # A running server watches the folder, and must never see half a version.
        with writing_to(folder), draft_folder(folder) as draft:
            write_saved_model(graph, None, draft)
            return _as_next_version(draft)


def _export_task(
    task: Task[Any], folder: Path, probes: Iterable[str] | None, options: dict[str, Any]
) -> Path:
    from keras_transformer.export.serving_graph import write_saved_model

    check_has_model(task, "be exported again")
    texts = probe_texts(task, probes)
    with without_xla():
        task, graph = _task_graph(task, options)
    with writing_to(folder), draft_folder(folder) as draft:
        with without_xla():
            write_saved_model(graph, task.origin, draft)
        write_settings(draft / EXTRAS, task.name, stored_settings(task))
        check_export(task, draft, texts)
        return _as_next_version(draft)


def _task_graph(task: Task[Any], options: dict[str, Any]) -> tuple[Task[Any], "Graph"]:
    """The task with those options, and its graph."""
    try:
        from keras_transformer.tokenizers.graph.forms import graph_tokenizer
    except ModuleNotFoundError as error:
        raise InputError(f"A SavedModel needs tensorflow-text: {error}.") from None
    from keras_transformer.export.serving_graph import task_graph

    if not (serving := part_of(task, "serving")):
        raise InputError(f"The task {task.name} has no SavedModel.")
    own = {
        name: options[name]
        for name in inspect.getfullargspec(serving.signatures).kwonlyargs
        if name in options
    }
    options = {name: value for name, value in options.items() if name not in own}
    if fixed := [name for name in options if name not in getattr(serving, "OPTIONS", options)]:
        raise InputError(f"`{fixed[0]}` is no option for a SavedModel that is to {task.name}.")
    task = as_exported(task, options)
    model, tokenizer = task.model, graph_tokenizer(task.tokenizer)
    return task, task_graph(model, tokenizer, serving.signatures(task, model, tokenizer, **own))


def _as_next_version(draft: Path) -> Path:
    flush_folder(draft)
    versions = [int(child.name) for child in draft.parent.iterdir() if child.name.isdecimal()]
    for version in itertools.count(max(versions, default=0) + 1):
        destination = draft.with_name(str(version))
        try:
            return draft.rename(destination)
        except OSError:
            if not destination.exists():  # Or else another export has just taken the number.
                raise
    raise AssertionError
