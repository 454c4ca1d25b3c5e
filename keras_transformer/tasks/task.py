"""What every task is: text in and answers out, round an engine. No Keras is loaded here."""

import contextlib
import copy
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

from keras_transformer.data.preprocessor import Example, Preprocessor
from keras_transformer.errors import InputError, writing_to
from keras_transformer.files import PathLike, has_content, local_path, replacing_folder
from keras_transformer.formats import settings_file
from keras_transformer.options.groups import names_of
from keras_transformer.tasks.engine import Engine, refusal
from keras_transformer.tasks.folder import (
    EXTRAS,
    NOT_THE_RUNS,
    RECORD_FILE,
    check_task,
    is_ctranslate2,
    read_if_ours,
    read_settings,
    saved_model_in,
    settings_path,
)
from keras_transformer.tokenizers.stored import checksums_of
from keras_transformer.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Model = TypeVar("Model", bound="keras.Model")
DType: TypeAlias = "str | keras.DTypePolicy | None"

# A new task is a folder beside this file, and a line here.
TASKS = {
    "translate": f"{__package__}.translate.translator:Translator",
    "classify": f"{__package__}.classify.classifier:Classifier",
    "tag": f"{__package__}.tag.tagger:Tagger",
    "embed": f"{__package__}.embed.embedder:Embedder",
    "generate": f"{__package__}.generate.generator:Generator",
    "masked": f"{__package__}.masked.masked_encoder:MaskedEncoder",
}
_TEMPLATE = "chat_template.jinja"
_EXPORTS = {"ctranslate2_engine": "a CTranslate2 export", "saved_model_engine": "a SavedModel"}


class Parts(NamedTuple):
    """Where a task's other parts are. Each is imported only when it is needed, as most load Keras.

    Attributes:
        keras_engine: Its `KerasEngine`, as "module:class".
        ctranslate2_engine: Its `CTranslate2Engine`. None here and below is a part that it lacks.
        saved_model_engine: Its `SavedModelEngine`.
        trainer: Its `Trainer`.
        serving: A module with `signatures(task, model, graph_tokenizer)`, which a SavedModel
            serves. Its `OPTIONS`, if it has any, are the only ones that an export may change.
            Any keyword-only arguments of `signatures` are further options of that export.
        exporting: A module with any of `to_ctranslate2(task)`, which gives a `Conversion`;
            `to_transformers(task, files)`, which gives the files to add or replace; and
            `difference(task, export, texts)`, which says how an export's answers differ, if so.
    """

    keras_engine: str
    ctranslate2_engine: str | None = None
    saved_model_engine: str | None = None
    trainer: str | None = None
    serving: str | None = None
    exporting: str | None = None


class Signature(NamedTuple):
    """One way to call a SavedModel. Every input and output has a row for each request.

    `function` gets valid UTF-8 only. To refuse a row itself, it adds an "error" to its outputs.
    """

    function: Callable[..., dict[str, Any]]
    inputs: Mapping[str, str] = {"text": "string"}  # The dtype of each vector, by name
    warm_up: Mapping[str, Any] = {}  # One row of each input for which no usual value will do


class EvaluationFiles(NamedTuple):
    """The files with texts and right answers that `evaluate` was given, as its flags name them."""

    source: Any  # Each of these four is a path, or None.
    target: Any
    table: Any
    text: Any
    columns: Any  # A tuple of names or numbers, or None
    reading: dict[str, Any]  # The format, header, delimiter, quoted, sheet and encoding

    def only(self, *names: str) -> bool:
        """Whether these files were given, and no other."""
        files = ("source", "target", "table", "text")
        return {name for name in files if getattr(self, name)} == set(names)

    @staticmethod
    def columns_of(examples: Iterable[Example]) -> list[Any]:
        """The texts, the right answers and any second texts. Blank rows are left out."""
        if not (rows := [row for row in examples if any(row)]):
            raise InputError("There is no text to evaluate.")
        texts, *pairs, answers = zip(*rows, strict=True)
        return [texts, answers, *pairs]


class Task(Generic[Model]):
    """Storing, loading and `dataset`. A subclass adds `evaluate` and the method that does its job.

    Attributes:
        origin: The name, revision and license of the checkpoint that it came from, if any.
        checkpoint_config: That checkpoint's config.json.
    """

    name: ClassVar[str]  # A verb: its command, its `train --task`, and its name in a folder
    parts: ClassVar[Parts]
    option_groups: ClassVar[tuple[type, ...]] = ()  # The dataclasses of its options
    origin: dict[str, Any] | None = None
    checkpoint_config: dict[str, Any] | None = None

    def __init__(self, model: Model, tokenizer: Vocabulary) -> None:
        # `load` passes the engine of an export in place of a model.
        is_export = isinstance(model, Engine)
        self._engine: Any = model if is_export else part_of(self, "keras_engine")(model, tokenizer)

    @property
    def model(self) -> Model:
        """The Keras model. An export has none."""
        return self._engine.model

    @property
    def tokenizer(self) -> Vocabulary:
        """A SavedModel has none, apart from that in its graph."""
        return self._engine.tokenizer

    @classmethod
    def load(cls, folder: PathLike, *, dtype: DType = None) -> Self:
        """As `keras_transformer.load`, but it refuses another task, and editors see its type."""
        return cls._opened(find_stored(folder, cls.name), dtype)

    @classmethod
    def _opened(cls, found: "Stored", dtype: DType) -> Self:
        arguments = cls._arguments_in(found.settings, found.folder)
        engine = part_of(cls, found.engine)
        if engine is None:
            raise InputError(f"{found.folder} is an export that a model to {cls.name} cannot have.")
        if found.engine == "keras_engine":
            from keras_transformer.tasks.model_folder import read_model_folder

            stored = read_model_folder(found.folder, found.settings, engine.model_type, dtype)
            task = cls(stored.model, stored.tokenizer, **arguments)
            task.checkpoint_config = stored.checkpoint_config
        elif dtype is not None:
            raise InputError("`dtype` is for a model folder. An export keeps the one that it has.")
        else:
            task = cls(engine(found.folder, found.settings), None, **arguments)  # type: ignore[arg-type]
        task.origin = found.settings.get("origin")
        task._loaded(found.settings)
        return task

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes a model folder: in float32 unless quantized, LoRA merged, and no optimizer.

        `overwrite` replaces a model that was stored there, and never any other file. The folder
        keeps LoRA's updates too, for `save_adapter`.
        """
        check_has_model(self, "be saved")
        from keras_transformer.tasks.model_folder import contents_of, write_model_folder

        folder, contents = local_path(folder), contents_of(self)
        if has_content(folder) and not overwrite:
            raise InputError(f"{folder} is not empty. Pass `overwrite=True` to write into it.")
        if read_if_ours(folder / RECORD_FILE):
            contents.settings[NOT_THE_RUNS] = True
        place = contextlib.nullcontext(folder) if folder.exists() else replacing_folder(folder)
        with writing_to(folder), place as destination:
            write_model_folder(destination, contents)

    def save_adapter(self, folder: PathLike) -> Path:
        """Writes its LoRA and any head as PEFT's files into a new or empty folder, and returns it.

        The LoRA is that of `model.enable_lora`, of `load_adapter`, or of the run that trained it.
        """
        check_has_model(self, "give an adapter")
        from keras_transformer.pretrained.peft_files import write_adapter

        # Training may have given the model a template that its base lacks.
        files = {name: each for name, each in self.tokenizer.files.items() if name == _TEMPLATE}
        return write_adapter(self.model, folder, self.origin, self.checkpoint_config, files)

    def load_adapter(self, folder: PathLike) -> None:
        """Takes the LoRA and any head of PEFT's files, in place of an adapter that it has.

        The updates stay apart from the frozen weights, and can be trained on. The tokenizer and the
        labels stay this task's; `from_pretrained` of the adapter gives a task with the adapter's.

        Args:
            folder: It may also be a name on the Hugging Face Hub.
        """
        check_has_model(self, "take an adapter")
        from keras_transformer.pretrained.peft_files import read_adapter

        read_adapter(self.model, folder, self.checkpoint_config)

    def dataset(
        self,
        examples: Iterable[Example],
        *,
        batch_tokens: int = 2400,
        max_length: int = 256,
        seed: int = 0,
        start_step: int = 0,
        steps: int | None = None,
        fixed_shapes: bool | None = None,
        cache_folder: PathLike | None = None,
    ) -> "tf.data.Dataset":
        """Shuffled batches of similar lengths, for the `fit` and `evaluate` of `model`.

        A translator's examples are (source, target) strings, and it adds its prefix to each. A
        classifier's are (text, label) or (text, pair, label), and a tagger's (text, entities).
        A generator's are texts, lists of messages, or (question, answer).
        `translation_dataset` explains the other arguments.
        """
        from keras_transformer.data.dataset import dataset_of

        arguments = (batch_tokens, max_length, seed, start_step, steps, fixed_shapes, cache_folder)
        return dataset_of(examples, self._preprocessor, *arguments)

    def describe(self) -> str:
        """What it will do, in a sentence or two. `import` prints this."""
        return f"It will {self.name}."

    @classmethod
    def _read_evaluation_files(cls, files: EvaluationFiles) -> list[Any]:
        """The positional arguments of `evaluate`, for the command of that name."""
        raise InputError(f"The command cannot evaluate a model of the task {cls.name}.")

    def _preprocessor(self, max_length: int) -> Preprocessor:
        raise InputError(f"A model of the task {self.name} cannot be trained here.")

    @classmethod
    def _open_parent(cls, name: str, dtype: DType) -> "Task[Any]":
        """The model of `init_from`, for a run that learns this task."""
        return load_model_folder(name, "be trained", dtype=dtype)

    def _loaded(self, settings: dict[str, Any]) -> None:
        """Takes what else it needs from its folder's JSON, once it is opened."""

    def _set_options(self, options: dict[str, Any]) -> None:
        """Makes these of `option_groups` its defaults. It must not change an object in place."""

    def _settings(self) -> dict[str, Any]:
        """What its folder's JSON holds."""
        return {"arguments": {}}

    @classmethod
    def _arguments_in(cls, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
        """The keyword arguments of `__init__`, from what `_settings` gave."""
        arguments = settings.get("arguments", {})
        try:
            inspect.signature(cls).bind(None, None, **arguments)
        except TypeError as error:
            file = folder / settings_file(cls.name)
            raise InputError(f"{file} is damaged: {error!s:.200}.") from None
        return arguments


class Stored(NamedTuple):
    folder: Path  # Of a SavedModel, the one version
    engine: str  # The field of `Parts` that runs it
    settings: dict[str, Any]  # With its "task"


def load(folder: PathLike, *, dtype: DType = None) -> Any:
    """Opens a model or training folder, a CTranslate2 export or a SavedModel, as its task.

    All give the same class with the same methods, and what an export cannot do is refused by name.
    A CTranslate2 export runs without Keras. No code in a folder is run.

    Args:
        folder: Of a folder of SavedModel versions, the newest is opened.
        dtype: The policy of a Keras model, such as "mixed_bfloat16". By default it is Keras's
            global one or, while that is float32, the stored one.
    """
    return open_stored(find_stored(folder), dtype)


def open_stored(found: Stored, dtype: DType = None) -> Any:
    if (name := found.settings["task"]) not in TASKS:
        raise InputError(
            f"The task of {found.folder} is {name!r:.40}, which this release does not know. "
            "Upgrade keras3-transformer."
        )
    return task_class(name)._opened(found, dtype)


def load_model_folder(folder: PathLike, action: str, *, dtype: DType = None) -> Any:
    """For an `action` that needs the Keras model, such as "be trained". An export is refused."""
    found = find_stored(folder)
    if kind := _EXPORTS.get(found.engine):
        raise refusal(f"{folder} is {kind}", action)
    return open_stored(found, dtype)


def open_parent(name: str, task: str | None, dtype: DType) -> Task[Any]:
    """What `init_from` names, as the run's `task` opens it."""
    kind: type[Task[Any]] = task_class(task) if task and task in TASKS else Task
    return kind._open_parent(name, dtype)


def find_stored(folder: PathLike, wanted_task: str | None = None) -> Stored:
    """What a folder holds, from its JSON file alone."""
    folder = local_path(folder)
    if not (version := saved_model_in(folder)):
        engine = "ctranslate2_engine" if is_ctranslate2(folder) else "keras_engine"
        return Stored(folder, engine, read_settings(folder, wanted_task))
    if knows_settings := bool(settings_path(version / EXTRAS)):
        settings = read_settings(version / EXTRAS)
    else:
        settings = {"task": _task_by_outputs(version)}
    check_task(folder, settings["task"], wanted_task)
    return Stored(version, "saved_model_engine", settings | {"knows_settings": knows_settings})


def task_class(name: str) -> type[Task[Any]]:
    return pkgutil.resolve_name(TASKS[name])


def part_of(task: Task[Any] | type[Task[Any]], field: str) -> Any:
    """The class or module that a field of its `Parts` names, or None."""
    name = getattr(task.parts, field)
    return name and pkgutil.resolve_name(name)


def check_has_model(task: Task[Any], action: str) -> None:
    if task._engine.is_export:
        raise task._engine.refusal(action)


def as_exported(task: Task[Model], options: dict[str, Any]) -> Task[Model]:
    """The task with these options as its defaults, and its model in float32 with LoRA merged."""
    from keras_transformer.models.copies import portable

    known = {name for group in task.option_groups for name in names_of(group)}
    if foreign := [name for name in options if name not in known]:
        raise InputError(f"`{foreign[0]}` is no option of `task={task.name}`.")
    changed = copy.copy(task)
    changed._set_options(options)
    if (model := portable(task.model)) is not task.model:
        changed._engine = part_of(task, "keras_engine")(model, task.tokenizer)
    return changed


def evaluation_arguments(task: Task[Any], files: EvaluationFiles) -> list[Any]:
    return task._read_evaluation_files(files)


def stored_settings(task: Task[Any]) -> dict[str, Any]:
    """What the JSON file of its model folder, and of each export, holds."""
    return task._settings() | {"checksums": checksums_of(task.tokenizer), "origin": task.origin}


def _task_by_outputs(version: Path) -> str:
    """For a SavedModel without settings, as earlier releases wrote them."""
    from keras_transformer.tasks.session import read_graph

    signature = read_graph(version).signature_def["serving_default"]
    for name in TASKS:
        engine = part_of(task_class(name), "saved_model_engine")
        if engine and set(signature.inputs) == {"text"} and engine.output in signature.outputs:
            return name
    raise InputError(
        f"{version} is the SavedModel of a Keras model, and not of a task. Open it with "
        "tf.saved_model.load."
    )
