"""A model and its tokenizer: text in, text out."""

import dataclasses
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_transformer.data.batches import padded, teacher_forcing
from keras_transformer.decoding.beam_update import length_divisor
from keras_transformer.models.transformer import Transformer
from keras_transformer.translation.evaluation import Evaluation, evaluate_translations
from keras_transformer.translation.model_folder import read_model_folder, write_model_folder
from keras_transformer.translation.runner import Runner
from keras_transformer_runtime.errors import InputError, TooLongError, check_at_least, check_number
from keras_transformer_runtime.files import PathLike, has_content
from keras_transformer_runtime.options import group_of, takes
from keras_transformer_runtime.search_options import MAX_BEAMS, MAX_INPUT_TOKENS, SearchOptions
from keras_transformer_runtime.tokenizer import Tokenizer
from keras_transformer_runtime.vocabulary import (
    MAX_CHARACTERS_PER_TOKEN,
    encode_start,
    readable_pieces,
)

# For a text that gives no tokens, or only white space, so that no line turns empty.
NO_TRANSLATION = "⁇"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Hypothesis(NamedTuple):
    """A translation, and its log-probability over the length penalty."""

    text: str
    score: float


class AttentionMaps(NamedTuple):
    """One pair's pieces, and (layers, heads, queries, keys) weights by kind of attention."""

    source_pieces: list[str]
    target_pieces: list[str]
    weights: dict[str, np.ndarray]


class Translator:
    """Translates, scores and evaluates text, and is what a model folder stores."""

    @takes(SearchOptions)
    def __init__(self, model: Transformer, tokenizer: Tokenizer, **options: Any) -> None:
        """The search options become the defaults of its methods and of the exports.

        Args:
            model: A `Transformer`. Its weights are used as they are at each call.
            tokenizer: The tokenizer that it was trained with.
        """
        _check_fit(model, tokenizer)
        self._model, self._tokenizer = model, tokenizer
        vars(self).update(vars(SearchOptions(**options).overridden()))
        self._runner = Runner(model, tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runner": None}  # Its compiled functions belong to this model.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._runner = Runner(self._model, self._tokenizer)

    @classmethod
    def load(cls, folder: PathLike) -> "Translator":
        """Opens a model or training folder. No code in it is run."""
        model, tokenizer, search = read_model_folder(Path(folder))
        return cls(model, tokenizer, **dataclasses.asdict(search))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes a model folder: in float32 unless quantized, LoRA merged, and no optimizer."""
        if has_content(Path(folder)) and not overwrite:
            raise InputError(f"{folder} is not empty. Pass `overwrite=True` to write into it.")
        write_model_folder(Path(folder), self.model, self.tokenizer, group_of(SearchOptions, self))

    @property
    def model(self) -> Transformer:
        return self._model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def max_input_tokens(self) -> int:
        """1,024, or less if the model has learned fewer positions."""
        return min(MAX_INPUT_TOKENS, (self.model.encoder_stack.max_length or math.inf) - 1)

    @takes(SearchOptions, as_overrides=True)
    def translate(
        self,
        texts: Iterable[str],
        num_beams: int | None = None,
        *,
        truncate: bool = False,
        **options: Any,
    ) -> list[str]:
        """One translation for each text, in order. Only a blank text gives an empty one.

        A text over `max_input_tokens` is refused before any work, or cut with `truncate`.
        """
        lists = self.translate_n_best(texts, 1, num_beams=num_beams, truncate=truncate, **options)
        return [best.text for (best,) in lists]

    @takes(SearchOptions, as_overrides=True)
    def translate_n_best(
        self, texts: Iterable[str], n_best: int, *, truncate: bool = False, **options: Any
    ) -> list[list[Hypothesis]]:
        """Up to `n_best` (text, score) for each text, best first. A blank text has one, empty."""
        check_at_least(1, n_best=n_best)
        check_number(1, below=MAX_BEAMS + 1, n_best=n_best)
        search = group_of(SearchOptions, self)
        search = search.overridden(num_beams=max(search.num_beams, n_best)).overridden(**options)
        if n_best > search.num_beams:
            raise InputError(f"`n_best` is {n_best}, but `num_beams` is only {search.num_beams}.")
        texts = _as_list(texts)
        sources = self._encode(texts, truncate)
        results = [[Hypothesis(NO_TRANSLATION if text.strip() else "", 0.0)] for text in texts]
        filled = [index for index, source in enumerate(sources) if source]
        prefixes = self._encode([search.target_prefix], side="target") * len(filled)
        searched = self._runner.search([sources[i] for i in filled], prefixes, search)
        for index, beams in zip(filled, searched, strict=True):
            results[index] = [
                Hypothesis(self.tokenizer.decode([ids])[0].strip() or NO_TRANSLATION, score)
                for rank, (ids, score) in enumerate(beams[:n_best])
                if rank == 0 or score > -math.inf
            ]
        return results

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        length_penalty: float | None = None,
        truncate: bool = False,
    ) -> list[float]:
        """Each pair's score as search gives it; with `length_penalty=0`, its log-probability."""
        length_penalty = self.length_penalty if length_penalty is None else length_penalty
        check_number(0, length_penalty=length_penalty)
        totals, lengths = self._log_probabilities(_as_list(sources), _as_list(targets), truncate)
        return (totals / ops.convert_to_numpy(length_divisor(lengths, length_penalty))).tolist()

    @takes(SearchOptions, as_overrides=True)
    def evaluate(
        self,
        sources: Iterable[str],
        references: Iterable[str],
        *,
        truncate: bool = False,
        **options: Any,
    ) -> Evaluation:
        """Translates `sources`, and gives BLEU, chrF and the perplexity of the references."""
        sources, references = _as_list(sources), _as_list(references)
        if not sources:
            raise InputError("There is no text to evaluate.")
        totals, lengths = self._log_probabilities(sources, references, truncate)
        translations = self.translate(sources, truncate=truncate, **options)
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(-totals.sum() / lengths.sum()))
        return evaluate_translations(translations, references, perplexity)

    def attention(self, source: str, target: str | None = None) -> AttentionMaps:
        """Where the model looks while it produces `target`, by default its own translation."""
        source_ids = self._encode(_as_list([source]))
        if not source_ids[0]:
            raise InputError("There is no text to show the attention of.")
        target = self.translate([source])[0] if target is None else target
        target_ids = self._encode(_as_list([target]), True, "target")
        ids = self.tokenizer.special_ids
        inputs, labels = teacher_forcing(padded(source_ids, ids), padded(target_ids, ids), ids)
        scores = self.model.attention_scores(inputs)
        return AttentionMaps(
            readable_pieces(self.tokenizer, inputs["encoder_token_ids"][0]),
            readable_pieces(self.tokenizer, labels[0]),
            {kind: ops.convert_to_numpy(ops.cast(w[0], "float32")) for kind, w in scores.items()},
        )

    def _log_probabilities(
        self, sources: list[str], targets: list[str], truncate: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        source_ids = self._encode(sources, truncate, "source")
        target_ids = self._encode(targets, truncate, "target")
        if len(source_ids) != len(target_ids):
            raise InputError(f"There are {len(source_ids)} sources but {len(target_ids)} targets.")
        lengths = np.array([len(row) + 1 for row in target_ids])
        return self._runner.log_probabilities(source_ids, target_ids), lengths

    def _encode(
        self, texts: list[str], truncate: bool = False, side: str = "input"
    ) -> list[list[int]]:
        limit = self.max_input_tokens
        rows = encode_start(self.tokenizer, texts, limit, target=side == "target")
        for line, (text, row) in enumerate(zip(texts, rows, strict=True), 1):
            if not truncate and (len(row) > limit or len(text) > limit * MAX_CHARACTERS_PER_TOKEN):
                raise TooLongError(line, limit, side)
        return [row[:limit] for row in rows]


def _check_fit(model: Transformer, tokenizer: Tokenizer) -> None:
    if model.vocabulary_size != tokenizer.vocabulary_size:
        raise InputError(
            f"`tokenizer` has {tokenizer.vocabulary_size} pieces, "
            f"but `model` has a vocabulary of {model.vocabulary_size}."
        )
    needed = tokenizer.special_ids.as_model_arguments()
    if any(getattr(model, name) != value for name, value in needed.items()):
        arguments = ", ".join(f"{name}={value}" for name, value in needed.items())
        raise InputError(f"For the special ids of `tokenizer`, make `model` with {arguments}.")


def _as_list(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise InputError("Expected a list of strings, but got one string. Put it in a list.")
    texts = list(texts)
    for line, text in enumerate(texts, 1):
        if not isinstance(text, str) or _SURROGATE.search(text):
            raise InputError(f"Text {line} must be a valid Unicode string, but is {text!a:.60}.")
    return texts
