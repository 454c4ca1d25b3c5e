"""What a task tells a training run, and what the run decides from it. The run knows no task."""

import abc
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import keras

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.data.preprocessor import Example, Preprocessor
from keras_transformer.errors import InputError
from keras_transformer.models.copies import copy_weights
from keras_transformer.models.headed_model import HeadedModel
from keras_transformer.models.presets import Recipe
from keras_transformer.options.groups import given
from keras_transformer.options.training import TrainingConfig, paths_of
from keras_transformer.tasks.corpus import Corpus
from keras_transformer.tasks.task import Task
from keras_transformer.tokenizers.tokenizer import Tokenizer
from keras_transformer.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Tables = dict[str, list[Sequence[str]]]  # By tag. Each one's first row holds the columns' names.
Sampler = Callable[[Any], Tables]  # Of a task
Schedule = Callable[[int], dict[str, Any]]  # From the steps of an epoch to fields of a `Recipe`

_TABLE_OPTIONS = ("columns", "format", "header", "delimiter", "quoted", "encoding", "sheet")
_SHOWN_EXAMPLES, _SHOWN_CHARACTERS = 3, 100


class Text(NamedTuple):
    corpora: Sequence[BaseCorpus]
    validation: list[Example] | None
    is_held_out: bool = False  # Whether the validation examples were taken from the corpora


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposal:
    """What a task makes of its text and its parent. The user's options go before all of it."""

    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # Training options
    schedule: Schedule | None = None  # The defaults that depend on the length of an epoch
    model_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # That the data fix
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # To add to the plan's
    notes: Sequence[str] = ()
    text: Text | None = None  # In place of the text as it was read


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A run with every default filled in. `training/plan.py` makes it."""

    text: Text
    recipe: Recipe  # Its steps are final only after `with_length`.
    schedule: Schedule | None
    model_arguments: Mapping[str, Any]  # All but XLA, the dtype and those that the tokenizer sets
    max_length: int  # The most tokens of a row
    clip_norm: float | None
    precision: str
    use_xla: bool
    facts: Mapping[str, Any]  # What a resumed run must share, under the words of its error
    notes: Sequence[str]  # What the run says first


class Validator(abc.ABC):
    """How a task is scored on validation examples, and which of two models is the better."""

    # The scores that rank models, the weightiest first: 1 if more is better, and -1 if less is.
    ranking: dict[str, int]
    examples: list[Example]
    method = ""  # Whatever else the scores depend on. They compare only under the same one.

    @abc.abstractmethod
    def evaluate(self, task: Any) -> Any:
        """A dataclass. TensorBoard gets those of its fields that are numbers."""

    def describe(self, result: Any) -> str:
        return ", ".join(f"{name} {getattr(result, name):.4g}" for name in self.ranking)

    def tables(self, task: Any) -> Tables:
        """Samples for TensorBoard."""
        return {}

    def figures(self, task: Any) -> Iterable[tuple[str, "Figure"]]:
        """Pictures for TensorBoard, each with a tag such as "attention/cross"."""
        return ()


@dataclasses.dataclass
class Trainer(abc.ABC):
    """One run's data, model and loss. The run calls the hooks in the order they stand in.

    A task must write `preprocessor`, `validator` and `task`. The other hooks have defaults.
    """

    task_type: ClassVar[type[Task[Any]]]
    # The model without any head. A run's options, such as `dropout`, are its arguments.
    body_type: ClassVar[type[keras.Model]]
    default_preset: ClassVar[str] = "tiny"
    options: ClassVar[tuple[str, ...]] = ()  # Those it takes of the ones that not all tasks take
    read_table: ClassVar[Callable[..., Corpus]] = Corpus.from_table

    config: TrainingConfig  # As the user gave it
    parent: Task[Any] | None  # The model of `init_from`
    # It is stored with the run, so that a resumed one can decide as it did at its start.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_new: bool = True

    @classmethod
    def rebuild_parent(
        cls, tokenizer: Vocabulary, arguments: dict[str, Any], folder: Path
    ) -> Task[Any]:
        """For a resumed run that has lost both its first parent and its own stored model."""
        raise InputError(f"Cannot resume {folder} without the `init_from` that it began with.")

    def read(self) -> Text:
        """Opens the files that the options name."""
        corpora, validation = self._files()
        if not corpora:
            raise InputError("Give the text: `table`.")
        return text_of(corpora, validation)

    def propose(self, recipe: Recipe) -> Proposal:
        """`recipe` is the preset's."""
        return Proposal(notes=self._first_examples())

    def learn_tokenizer(self, examples: Iterable[Example], size: int, is_exact: bool) -> Vocabulary:
        texts, reserved = itertools.chain.from_iterable(examples), self.config.reserved_tokens
        return Tokenizer.train(texts, size, exact_size=is_exact, reserved_tokens=reserved)

    @abc.abstractmethod
    def preprocessor(self, tokenizer: Vocabulary, max_length: int) -> Preprocessor: ...

    @abc.abstractmethod
    def validator(self, plan: Plan, examples: list[Example], preprocessor: Any) -> Validator: ...

    def study(self, parts: Sequence[EncodedCorpus]) -> Iterator[str]:
        """Looks at the encoded corpora before training, and yields what the user should know."""
        yield from ()

    def model(self, tokenizer: Vocabulary, arguments: dict[str, Any]) -> keras.Model:
        """The model to train, with its first weights."""
        model = new_model(self.body_type, tokenizer, arguments)
        if self.parent:
            copy_weights(self.parent.model, model)
        return model

    def compile(self, plan: Plan, model: keras.Model) -> None:
        """By default with the paper's optimizer and the model's own loss."""
        model.compile(
            plan.recipe.optimizer(model.hidden_dim, plan.recipe.steps, plan.clip_norm),
            label_smoothing=plan.recipe.label_smoothing,
            accumulation_steps=self.config.accumulation_steps,
        )

    @abc.abstractmethod
    def task(self, plan: Plan, model: keras.Model, preprocessor: Any) -> Task[Any]:
        """What is validated and stored."""

    def sampler(self) -> Sampler | None:
        """What TensorBoard shows at each checkpoint, also without validation text."""
        return None

    @functools.cached_property
    def text(self) -> Text:
        return self.read()

    def _first_examples(self, shown: Callable[[Example], Example] = tuple) -> list[str]:
        """Lines from which a new run's user sees that the text was read rightly."""
        lines = []
        for corpus in self.text.corpora if self.is_new else ():
            lines.append(f"The first examples of {corpus.name}:")
            for example in itertools.islice(corpus, _SHOWN_EXAMPLES):
                cells = (a[:_SHOWN_CHARACTERS] if isinstance(a, str) else a for a in shown(example))
                lines.append("  " + "  ->  ".join(f"{cell!r:.400}" for cell in cells))
        return lines

    def _files(self) -> tuple[list[Corpus], list[Corpus]]:
        """The aligned files and the tables for training, and those for validation."""
        config, read_table = self.config, type(self).read_table

        def opened(sources: Any, targets: Any, tables: Any) -> list[Corpus]:
            sides = zip(paths_of(sources), paths_of(targets), strict=True)
            aligned = [Corpus.from_files(*pair, encoding=config.encoding) for pair in sides]
            options = given(config, _TABLE_OPTIONS)
            return aligned + [read_table(path, **options) for path in paths_of(tables)]

        return (
            opened(config.source, config.target, config.table),
            opened(config.valid_source, config.valid_target, config.valid_table),
        )


def text_of(corpora: list[Corpus], validation: list[Corpus]) -> Text:
    return Text(corpora, list(itertools.chain(*validation)) if validation else None)


def body_of(model: keras.Model) -> keras.Model:
    return model.encoder if isinstance(model, HeadedModel) else model


def new_model(
    model_type: type[keras.Model], tokenizer: Vocabulary, arguments: dict[str, Any]
) -> keras.Model:
    """With those of the arguments and of the tokenizer's special ids that the model takes."""
    known = {"dtype", *argument_defaults(model_type)}
    arguments = arguments | tokenizer.special_ids.as_model_arguments()
    return model_type(
        tokenizer.vocabulary_size, **{n: arguments[n] for n in known & set(arguments)}
    )


def argument_defaults(model_type: type) -> dict[str, Any]:
    """The arguments of a model's class and of its bases, but for those of Keras's."""
    bases = [base for base in reversed(model_type.__mro__) if base not in keras.Model.__mro__]
    inits = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    return {
        name: each.default
        for init in inits
        for name, each in inspect.signature(init).parameters.items()
        if name not in ("self", "args", "kwargs")
    }
