"""Learning to embed: from texts that match, or from pairs with scores."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from keras_transformer.data.corpus import BaseCorpus
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.data.holdout import Split, folded, hold_out
from keras_transformer.data.preprocessor import Example, Preprocessor
from keras_transformer.errors import InputError
from keras_transformer.models.copies import copy_weights
from keras_transformer.models.embedding_model import EmbeddingModel
from keras_transformer.models.presets import Recipe
from keras_transformer.tasks.corpus import Corpus
from keras_transformer.tasks.embed.data import EmbedderPreprocessor, batch_size_of, check_one_kind
from keras_transformer.tasks.embed.embedder import (
    Embedder,
    prompt_of,
    retrieval_prompts,
    with_model,
)
from keras_transformer.tasks.embed.files import evaluation_columns, has_score, is_whole
from keras_transformer.tasks.encoder.trainer import FineTuningTrainer
from keras_transformer.tasks.trainer import Plan, Proposal, Text, Validator
from keras_transformer.tokenizers.vocabulary import Vocabulary

_WHICH_TASK = "To learn labels from this embedder, pass `task=classify` or `task=tag`."
_SAMPLED_PAIRS = 1000


class PairValidator(Validator):
    def __init__(self, examples: list[Example], have_scores: bool) -> None:
        self.examples = list(filter(is_whole, examples))
        if not self.examples:
            raise InputError("The validation text has no whole pair.")
        check_one_kind({have_scores, *map(has_score, self.examples)})
        names = ("spearman", "pearson") if have_scores else ("ndcg_at_10", "mrr_at_10")
        self.ranking = dict.fromkeys(names, 1)

    def evaluate(self, task: Embedder) -> Any:
        return task.evaluate(*evaluation_columns(self.examples))

    def describe(self, result: Any) -> str:
        # The loss learns only the order of the scores, so their squared error says nothing.
        return super().describe(result) if "spearman" in self.ranking else str(result)


class EmbedderTrainer(FineTuningTrainer):
    """An embedder keeps its pooling, prompts and similarity. Any other encoder gets the mean."""

    task_type = Embedder
    options = ("batch_size", "validation_split", "source", "valid_source")
    read_table = Corpus.from_pairs
    rate_factor, usual_epochs = 1 / 3, 3
    _left_out = 0  # The examples that would show a held-out anchor to the training

    def read(self) -> Text:
        """Without a `task`, this one was chosen only because the parent is an embedder."""
        if self.config.task:
            return super().read()
        try:
            text = super().read()
            sample = list(itertools.islice(itertools.chain(*text.corpora), _SAMPLED_PAIRS))
        except InputError as error:
            raise InputError(f"{error} {_WHICH_TASK}") from None
        if self.is_new and 2 * len({each[1] for each in sample}) < len(sample):
            raise InputError(
                f"The second texts, such as {sample[0][1]!r:.60}, repeat as labels do. To bring "
                f"each first text near its second, pass `task=embed`. {_WHICH_TASK}"
            )
        return text

    def propose(self, recipe: Recipe) -> Proposal:
        proposal = super().propose(recipe)
        return dataclasses.replace(proposal, notes=[*proposal.notes, *self._notes()])

    def preprocessor(self, tokenizer: Vocabulary, max_length: int) -> EmbedderPreprocessor:
        return EmbedderPreprocessor(self._start, max_length, self._batch_size)

    def validator(self, plan: Plan, examples: list[Example], preprocessor: Any) -> PairValidator:
        return PairValidator(examples, bool(self._score_range))

    def study(self, parts: Sequence[EncodedCorpus]) -> Iterator[str]:
        if self.is_new and self.text.validation:
            seen = {folded(each[0]) for each in self.text.validation}
            count, training = len(seen), itertools.chain(*self.text.corpora)
            seen &= {folded(text) for each in training for text in each[:2] if folded(text) in seen}
            yield f"It has {len(seen)} of the {count} first texts of the validation pairs."

    def model(self, tokenizer: Vocabulary, arguments: dict[str, Any]) -> EmbeddingModel:
        start = self._start.model
        model = type(start).from_config(start.get_config() | arguments)
        copy_weights(start, model)
        return model

    def compile(self, plan: Plan, model: EmbeddingModel) -> None:
        model.compile(
            self.optimizer(plan),
            similarity=self._start.similarity_fn_name,
            accumulation_steps=self.config.accumulation_steps,
        )

    def task(self, plan: Plan, model: Any, preprocessor: Preprocessor) -> Embedder:
        return with_model(self._start, model)

    @functools.cached_property
    def _start(self) -> Embedder:
        parent = self.parent
        if isinstance(parent, Embedder):
            return parent
        model = EmbeddingModel(parent.model.encoder)
        return Embedder(model, parent.tokenizer, max_length=parent.max_length)

    @property
    def _batch_size(self) -> int | None:
        return batch_size_of(self.config.batch_size, self.config.batch_tokens)

    @functools.cached_property
    def _score_range(self) -> tuple[float, float] | None:
        """The lowest and the highest score, if the pairs have any. It refuses what cannot teach."""
        kinds, scores, first, is_varied = set[bool](), set[float](), None, False
        for example in filter(is_whole, itertools.chain(*self.text.corpora)):
            kinds.add(has_score(example))
            if has_score(example):
                scores = {min((*scores, example[2])), max((*scores, example[2]))}
            first = first or example
            is_varied |= len(example) > 2 or (example[0] != first[0] and example[1] != first[1])
        check_one_kind(kinds)
        if len(scores) == 1:
            raise InputError(
                f"All pairs have the score {min(scores):g}, so there is no order to learn. If "
                "they all match, choose only the two texts with `columns`."
            )
        if first and not is_varied:
            raise InputError(
                "The other pairs are each pair's negatives, but all share a text. Add pairs of "
                "other texts, or a column of negatives."
            )
        return (min(scores), max(scores)) if scores else None

    def _facts(self) -> dict[str, Any]:
        return {"`batch_size`": self._batch_size, "learning scores": bool(self._score_range)}

    def _hold_out(self, share: float | None) -> Split:
        """By anchor, so that validation asks what the training has seen in no column."""
        views = [_changed(each, _by_anchor) for each in self.text.corpora]
        split = hold_out(views, lambda a: [] if is_whole(a[1]) else None, share, self.config.seed)
        anchors = {folded(anchor) for anchor, _ in split.held_out}
        rest = itertools.chain(*split.corpora) if anchors else ()
        self._left_out = sum(folded(example[1]) in anchors for _, example in rest)
        corpora = [_changed(each, functools.partial(_without, anchors)) for each in split.corpora]
        return split._replace(corpora=corpora, held_out=[example for _, example in split.held_out])

    def _notes(self) -> Iterator[str]:
        if self._left_out:
            yield f"{self._left_out} more are left out, since they repeat a held-out first text."
        if self._score_range:
            lowest, highest = self._score_range
            yield f"It learns the order of the scores: {lowest:g} is least alike, {highest:g} most."
            return
        yield "It learns to find each anchor's positive among the other texts of its batch."
        query, document = (prompt_of(self._start, a) for a in retrieval_prompts(self._start))
        if query or document:
            yield f"Anchors get the prompt {query!r:.200}, and the other texts {document!r:.200}."


def _changed(corpus: BaseCorpus, change: Any) -> BaseCorpus:
    return BaseCorpus(corpus.name, functools.partial(change, corpus), corpus.identity)


def _by_anchor(corpus: BaseCorpus) -> Iterator[tuple[str, Example]]:
    return ((example[0], example) for example in corpus)


def _without(anchors: set[str], by_anchor: BaseCorpus) -> Iterator[Example]:
    for _, example in by_anchor:
        is_held = [isinstance(cell, str) and folded(cell) in anchors for cell in example]
        if not is_held[1]:
            yield tuple(cell for cell, held in zip(example, is_held, strict=True) if not held)
