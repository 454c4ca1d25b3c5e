"""Fine-tuning an encoder with a head: the recipe that classifying, tagging and embedding share."""

import abc
import collections
import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.holdout import FEWEST_TEXTS, Split, hold_out
from keras_transformer.data.labels import listed
from keras_transformer.data.preprocessor import Example
from keras_transformer.errors import InputError
from keras_transformer.models.classifiers import LabelModel
from keras_transformer.models.copies import copy_weights
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.presets import Recipe
from keras_transformer.optimization.adam import FusedAdam
from keras_transformer.optimization.schedule import LinearSchedule
from keras_transformer.options.training import USUAL_MAX_LENGTH, TrainingConfig
from keras_transformer.pretrained.heads import new_head
from keras_transformer.tasks.encoder.reports import LabelReport, ScoreReport
from keras_transformer.tasks.encoder.task import EncoderTask
from keras_transformer.tasks.trainer import Plan, Proposal, Text, Trainer, Validator
from keras_transformer.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEXTS_A_BATCH, _SAMPLED_TEXTS = 32, 2000
_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 5, 30, 300
_MOST_STEPS_BETWEEN_CHECKPOINTS = 1000
# The usual rates fall with the size of the layers: 3e-4 for MiniLM, 4e-5 for BERT's base model.
_RATE_TIMES_SIZE, _HIGHEST_RATE = 3e-4 * 6 * 384**2, 1e-3


class ReportValidator(Validator):
    """Passes the examples' first and last column, and any pairs, to the task's `evaluate`."""

    def __init__(self, examples: list[Example], gives_scores: bool = False) -> None:
        if not examples:
            raise InputError("The validation text has no labelled example.")
        self.examples = examples
        self.ranking = {"mean_squared_error": -1} if gives_scores else {"f1": 1, "macro_f1": 1}
        self._report: LabelReport | ScoreReport | None = None

    def evaluate(self, task: Any) -> LabelReport | ScoreReport:
        texts, *pairs, answers = zip(*self.examples, strict=True)
        self._report = report = task.evaluate(texts, answers, *pairs)
        return report

    def describe(self, result: LabelReport | ScoreReport) -> str:
        return str(result)

    def tables(self, task: Any) -> dict[str, list[Sequence[str]]]:
        return {"labels": [*self._report.table()]} if isinstance(self._report, LabelReport) else {}

    def figures(self, task: Any) -> Iterable[tuple[str, "Figure"]]:
        from keras_transformer.tasks.encoder.plots import plot_confusion  # It loads slowly.

        if isinstance(self._report, LabelReport):
            yield "confusion/validation", plot_confusion(self._report)


class FineTuningTrainer(Trainer):
    """The rate, the schedule and the held-out text of a run whose parent is any encoder's task."""

    body_type, default_preset = EncoderModel, "pretrained"
    parent: EncoderTask[Any]
    rate_factor, usual_epochs = 1.0, _EPOCHS
    has_classes = False

    def propose(self, recipe: Recipe) -> Proposal:
        config, parent, corpora = self.config, self.parent, self.text.corpora
        if not isinstance(parent, EncoderTask):
            raise InputError(
                f"`task={self.task_type.name}` fine-tunes an encoder. Name its folder with "
                "`init_from`, such as one from: keras-transformer import "
                "sentence-transformers/all-MiniLM-L6-v2 models/minilm"
            )
        encoder = parent.model.encoder
        longest = min(config.max_length or USUAL_MAX_LENGTH, parent.max_length)
        rate = self.rate_factor * _RATE_TIMES_SIZE / (encoder.num_layers * encoder.hidden_dim**2)
        batch_tokens = 256 * round(_TEXTS_A_BATCH * _mean_length(corpora, parent, longest) / 256)
        defaults = {
            "learning_rate": min(rate * (4 if config.lora_rank else 1), _HIGHEST_RATE),
            "batch_tokens": max(min(batch_tokens, 4096), longest, 256),
            "cooldown": 1.0,
            "label_smoothing": 0.0,
            "clip_norm": 1.0,
        }
        facts = self._facts()
        text, share, note = self._split()
        return Proposal(
            defaults=defaults,
            schedule=functools.partial(_schedule, config, self.usual_epochs),
            facts={"`validation_split`": share} | facts,
            notes=[*self._first_examples(self._shown), *note],
            text=text,
        )

    def compile(self, plan: Plan, model: Any) -> None:
        model.compile(
            self.optimizer(plan),
            label_smoothing=plan.recipe.label_smoothing,
            accumulation_steps=self.config.accumulation_steps,
        )

    def optimizer(self, plan: Plan) -> FusedAdam:
        recipe = plan.recipe
        assert recipe.learning_rate
        rate = LinearSchedule(
            recipe.learning_rate, recipe.warmup_steps, recipe.steps, recipe.cooldown
        )
        decay, clip = recipe.weight_decay or None, plan.clip_norm
        return FusedAdam(rate, epsilon=1e-8, weight_decay=decay, global_clipnorm=clip)

    def _facts(self) -> dict[str, Any]:
        """What else a resumed run must share."""
        return {}

    def _classes_of(self, example: Example) -> Iterable[str] | None:
        """Those that it teaches, or None if it cannot be scored."""
        return ()

    def _hold_out(self, share: float | None) -> Split:
        return hold_out(self.text.corpora, self._classes_of, share, self.config.seed)

    def _split(self) -> tuple[Text, float, list[str]]:
        """The text once a share of it is held out, that share, and what the user should know.

        A resumed run keeps the share that it began with, even if it now has validation text.
        """
        validation, share = self.text.validation, self.config.validation_split
        if share is None:
            share = self.record.get("identity", {}).get("`validation_split`")
        if share == 0 or (share is None and validation is not None):
            return self.text, 0.0, []
        split = self._hold_out(share)
        if self.config.validation_split and not split.held_out:
            reason = ", since each class must keep a text to learn from" * self.has_classes
            raise InputError(
                f"`validation_split={share}` holds out none of the {split.total} examples{reason}. "
                "Raise it, or leave it out."
            )
        if not split.held_out:
            more = ", and classes that can spare one" * self.has_classes
            note = (
                f"Nothing is held out for validation: that takes {FEWEST_TEXTS} different texts"
                f"{more}. The model will be the last, and has no score."
            )
            return self.text, 0.0, [note]
        if validation is not None:
            return Text(split.corpora, validation), split.share, []
        note = (
            f"{len(split.held_out)} of the {split.total} examples are held out for validation, to "
            "choose the best model. With `validation_split=0`, a new run learns from all."
        )
        return Text(split.corpora, split.held_out, is_held_out=True), split.share, [note]

    def _shown(self, example: Example) -> Example:
        return example


class EncoderTrainer(FineTuningTrainer):
    """For a head that gives labels. The parent's stays if it has all the data's labels."""

    problem_type, has_classes = "single_label", True

    @property
    @abc.abstractmethod
    def wanted_labels(self) -> list[str]:
        """Those of a new head."""

    @property
    @abc.abstractmethod
    def keeps_head(self) -> bool: ...

    @functools.cached_property
    def labels(self) -> list[str]:
        wanted = self.wanted_labels  # Which also checks them
        return self.parent.model.labels if self.keeps_head else wanted

    def model(self, tokenizer: Vocabulary, arguments: dict[str, Any]) -> LabelModel:
        start = self.parent.model
        if not isinstance(self.parent, self.task_type):
            start = new_head(start.encoder, self.task_type.name, self.labels, self.problem_type)
        elif not self.keeps_head:
            start = start.with_labels(self.labels, self.problem_type)
        config = start.get_config() | arguments
        if "problem_type" in config:
            config["problem_type"] = self.problem_type
        model = type(start).from_config(config)
        copy_weights(start, model)
        return model

    def _facts(self) -> dict[str, Any]:
        digest = hashlib.sha256(repr(self.labels).encode()).hexdigest()[:12]
        return {
            "`class_weight`": self.config.class_weight,
            "`problem_type`": self.problem_type,
            "the set of labels": f"{len(self.labels)} with the checksum {digest}",
        }

    def _describe_labels(self, counts: collections.Counter[str]) -> Iterator[str]:
        (commonest, most), *_, (rarest, fewest) = counts.most_common(1) + counts.most_common()
        yield (
            f"Labels: {len(counts)}. The commonest is {commonest!r:.60} ({most} times), and the "
            f"rarest {rarest!r:.60} ({fewest})."
        )
        yield f"The head is {'kept' if self.keeps_head else 'new'}, with {listed(self.labels)}."

    def _describe_repeats(self) -> str:
        answers, count = dict[int, int](), 0
        disputed = set()
        for *texts, answer in itertools.chain(*self.text.corpora):
            key, value, count = hash(tuple(texts)), hash(repr(answer)), count + 1
            if answers.setdefault(key, value) != value:
                disputed.add(key)
        line = f"It has {count - len(answers)} duplicates"
        line += f" ({len(disputed)} of them with other labels)" if disputed else ""
        if not self.text.validation:
            return f"{line}."
        shared = sum(hash(example[:-1]) in answers for example in self.text.validation)
        return f"{line} and {shared} of the {len(self.text.validation)} validation texts."


def _schedule(config: TrainingConfig, usual_epochs: int, steps_per_epoch: int) -> dict[str, Any]:
    epochs = min(max(usual_epochs, math.ceil(_FEWEST_STEPS / steps_per_epoch)), _MOST_EPOCHS)
    steps = config.steps or (config.epochs or epochs) * steps_per_epoch
    every = steps_per_epoch * max(steps // steps_per_epoch // _EPOCHS, 1)
    every = min(every, _MOST_STEPS_BETWEEN_CHECKPOINTS)
    return {"steps": steps, "warmup_steps": steps // 10, "checkpoint_every": every}


def _mean_length(corpora: Sequence[BaseCorpus], parent: EncoderTask[Any], longest: int) -> float:
    sample = itertools.islice(itertools.chain(*corpora), _SAMPLED_TEXTS)
    rows = parent.tokenizer.tokenize([" ".join(each[:-1]) for each in sample], max_length=longest)
    return sum(len(row.ids) for row in rows) / max(len(rows), 1)
