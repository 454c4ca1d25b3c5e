"""Learning to write: from plain text or from chats, from nothing or from a trained model."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.data.preprocessor import Example
from keras_transformer.errors import InputError, TruncationWarning
from keras_transformer.models.copies import copy_weights
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.models.presets import Recipe
from keras_transformer.optimization.adam import FusedAdam
from keras_transformer.optimization.schedule import LinearSchedule
from keras_transformer.options.training import USUAL_MAX_LENGTH, TrainingConfig, paths_of
from keras_transformer.tasks.corpus import Corpus
from keras_transformer.tasks.generate.chat import ChatTemplate, with_a_template
from keras_transformer.tasks.generate.data import LanguagePreprocessor, Passage, as_example
from keras_transformer.tasks.generate.generator import Generator, Perplexity
from keras_transformer.tasks.generate.prompts import PromptTooLongError
from keras_transformer.tasks.trainer import (
    Plan,
    Proposal,
    Sampler,
    Tables,
    Text,
    Trainer,
    Validator,
    text_of,
)
from keras_transformer.tokenizers.byte_level import learn_byte_level
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer
from keras_transformer.tokenizers.vocabulary import Vocabulary

_LONGEST_CHAT = 1024
# More passes than these over a small corpus teach it by heart.
_MOST_EPOCHS, _MOST_TUNING_EPOCHS = 16, 3
_FEWEST_STEPS, _MOST_TUNING_STEPS = 50, 500
# The usual rates of fine-tuning fall with the width: 3e-4 at 512, and 4e-5 at 4,096.
_RATE_TIMES_WIDTH = 3e-4 * 512
_SAMPLES, _SAMPLED_TOKENS, _PROMPT_CHARACTERS = 3, 64, 60


class PerplexityValidator(Validator):
    """It leaves out the chats that training would skip."""

    ranking = {"loss": -1}

    def __init__(self, examples: list[Example], preprocessor: LanguagePreprocessor) -> None:
        self.max_length = preprocessor.max_length

        def fits(example: Example) -> bool:
            if isinstance(read := as_example(example, "A chat"), Passage):
                return bool(read.text)
            ids, bounds = preprocessor.chat_row(read)
            return bool(bounds) and len(ids) - 1 <= self.max_length

        self.examples, self.method = list(filter(fits, examples)), f"rows of {self.max_length}"
        if not self.examples:
            raise InputError(
                "The validation text has no chat with an answer that fits into "
                f"`max_length={self.max_length}`."
            )

    def evaluate(self, task: Generator) -> Perplexity:
        return task.evaluate(self.examples, max_length=self.max_length)

    def describe(self, result: Perplexity) -> str:
        return str(result)


class GeneratorTrainer(Trainer):
    task_type, body_type, default_preset = Generator, LanguageModel, "tiny-lm"
    options = ("text", "valid_text", "preset", "label_smoothing")
    read_table = Corpus.from_chats
    parent: Generator | None
    _left_out = 0  # Of the validation examples

    def read(self) -> Text:
        config = self.config
        if not (config.text or config.table):
            raise InputError("Give the text: plain `text`, or a `table` of chats.")
        texts, valid_texts = (
            [Corpus.from_text(path, encoding=config.encoding) for path in paths_of(paths)]
            for paths in (config.text, config.valid_text)
        )
        tables, valid_tables = self._files()
        return text_of(texts + tables, valid_texts + valid_tables)

    def propose(self, recipe: Recipe) -> Proposal:
        config, parent, corpora = self.config, self.parent, self.text.corpora
        for name in ("tokenizer", "reserved_tokens"):  # SentencePiece's, which loses line breaks
            if getattr(config, name):
                raise InputError(f"`{name}` is no option of `task=generate`.")
        length = _LONGEST_CHAT if any(map(_holds_chats, corpora)) else USUAL_MAX_LENGTH
        defaults = {"label_smoothing": 0.0, "consistency_weight": 0.0, "clip_norm": 1.0}
        if isinstance(parent, Generator):
            length = min(length, parent.context_length)
            if parent.model.recipe == "pretrained" and not config.preset:
                rate = _RATE_TIMES_WIDTH / max(parent.model.hidden_dim, 512)
                defaults["learning_rate"] = rate * (4 if config.lora_rank else 1)
        if config.max_length and config.max_length > _LONGEST_CHAT:
            defaults["batch_tokens"] = max(config.max_length, 2048)  # A row must fit.
        return Proposal(
            defaults=defaults | {"max_length": length},
            schedule=functools.partial(_schedule, config, recipe),
            notes=self._first_examples(_shown),
        )

    def learn_tokenizer(self, examples: Iterable[Example], size: int, is_exact: bool) -> Vocabulary:
        def texts() -> Iterator[str]:
            for read in (as_example(each, "An example") for each in examples):
                if isinstance(read, Passage):
                    yield read.text
                else:
                    yield from (f"{each['role']}:\n{each['content']}" for each in read)

        return learn_byte_level(texts(), size, exact_size=is_exact)

    def preprocessor(self, tokenizer: Vocabulary, max_length: int) -> LanguagePreprocessor:
        assert isinstance(tokenizer, JsonTokenizer)
        are_chats = [*map(_holds_chats, self.text.corpora)]
        ends: list[int | None] = [*self.parent.end_token_ids] if self.parent else []
        if not (self.parent and all(are_chats)):
            ends.append(tokenizer.special_ids.end)
        if any(are_chats) or not all(isinstance(a, Passage) for a in self.text.validation or ()):
            tokenizer = with_a_template(tokenizer)
            ends.append(ChatTemplate(tokenizer).end_of_turn())
        known = [each for each in dict.fromkeys(ends) if each is not None]
        return LanguagePreprocessor(tokenizer, max_length, known)

    def validator(
        self, plan: Plan, examples: list[Example], preprocessor: LanguagePreprocessor
    ) -> PerplexityValidator:
        validator = PerplexityValidator(examples, preprocessor)
        self._left_out = len(examples) - len(validator.examples)
        return validator

    def study(self, parts: Sequence[EncodedCorpus]) -> Iterator[str]:
        if self._left_out:
            yield f"Validation leaves out {self._left_out} examples that are empty or too long."
        if any(part.skipped_long for part in parts):
            yield "To learn from longer chats, raise `max_length`."
        if self.parent and parts[0].preprocessor.tokenizer is not self.parent.tokenizer:
            yield "The model has no chat template, and gets a plain one."

    def model(self, tokenizer: Vocabulary, arguments: dict[str, Any]) -> LanguageModel:
        """It has no padding id, since any token may be text. A parent's table may be padded."""
        start = self.parent.model if self.parent else None
        model = LanguageModel(
            start.vocabulary_size if start else tokenizer.vocabulary_size,
            end_token_id=start.end_token_id if start else tokenizer.special_ids.end,
            pad_token_id=None,
            **arguments,
        )
        if start:
            copy_weights(start, model)
        return model

    def compile(self, plan: Plan, model: LanguageModel) -> None:
        recipe = plan.recipe
        peak = recipe.learning_rate or (model.hidden_dim * 4000) ** -0.5  # The paper's
        optimizer = FusedAdam(
            LinearSchedule(peak, recipe.warmup_steps, recipe.steps, recipe.cooldown),
            beta_2=0.99,
            epsilon=1e-8,
            weight_decay=recipe.weight_decay or None,
            global_clipnorm=plan.clip_norm,
        )
        model.compile(
            optimizer,
            label_smoothing=recipe.label_smoothing,
            consistency_weight=0.0,
            accumulation_steps=self.config.accumulation_steps,
        )

    def task(
        self, plan: Plan, model: LanguageModel, preprocessor: LanguagePreprocessor
    ) -> Generator:
        """Its context is as long as the rows that it, or its parent, has learned from."""
        arguments = self.parent.arguments() if self.parent else {}
        arguments["context_length"] = max(arguments.get("context_length", 0), plan.max_length)
        arguments["end_token_ids"] = preprocessor.end_token_ids
        return Generator(model, preprocessor.tokenizer, **arguments)

    def sampler(self) -> Sampler:
        all_examples = self.text.validation or itertools.chain(*self.text.corpora)
        examples = itertools.islice(all_examples, _SAMPLES)
        return functools.partial(_samples, [as_example(each, "An example") for each in examples])


def _schedule(config: TrainingConfig, recipe: Recipe, steps_per_epoch: int) -> dict[str, Any]:
    most = _MOST_TUNING_STEPS if config.init_from else recipe.steps
    epochs = _MOST_TUNING_EPOCHS if config.init_from else _MOST_EPOCHS
    steps = config.steps or (config.epochs or 0) * steps_per_epoch
    steps = steps or min(max(epochs * steps_per_epoch, _FEWEST_STEPS), most)
    return {
        "steps": steps,
        "warmup_steps": min(recipe.warmup_steps, steps // 10),
        "checkpoint_every": min(recipe.checkpoint_every, max(steps // 5, 10)),
    }


def _shown(example: Example) -> Example:
    read = as_example(example, "An example")
    if isinstance(read, Passage):
        return (read.text,)
    return tuple(f"{each['role']}: {each['content']}" for each in read[:4])


def _holds_chats(corpus: BaseCorpus) -> bool:
    return any(not isinstance(first, Passage) for first in itertools.islice(corpus, 1))


def _samples(examples: list[Any], generator: Generator) -> Tables:
    """A text's start is continued with the same draws each time. A chat's answer is greedy."""
    rows: list[Sequence[str]] = [("Prompt", "Output", "In the text")]
    for example in examples:
        if is_text := isinstance(example, Passage):
            prompt = shown = example.text[:_PROMPT_CHARACTERS].rsplit(" ", 1)[0]
            right = example.text[len(prompt) :][: 4 * _SAMPLED_TOKENS]
        elif turn := next((n for n, a in enumerate(example) if a["role"] == "assistant" and n), 0):
            prompt, right = example[:turn], example[turn]["content"]
            shown = prompt[-1]["content"]
        else:
            continue
        with (
            contextlib.suppress(PromptTooLongError),
            warnings.catch_warnings(action="ignore", category=TruncationWarning),
        ):
            [output] = generator.generate(
                [prompt], max_new_tokens=_SAMPLED_TOKENS, temperature=0.8 * is_text, seed=0
            )
            rows.append((shown, output, right))
    return {"samples": rows}
