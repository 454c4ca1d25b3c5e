"""A model and its tokenizer: text in, text out."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_transformer.data.batches import padded, teacher_forcing
from keras_transformer.data.corpus import PathLike
from keras_transformer.data.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer
from keras_transformer.decoding.beam_update import length_divisor
from keras_transformer.errors import InputError, check_at_least, check_number
from keras_transformer.evaluation import Evaluation, evaluate_translations
from keras_transformer.files import has_content
from keras_transformer.inference import Runner
from keras_transformer.model_folder import read_model_folder, write_model_folder
from keras_transformer.token_ids import UNKNOWN_ID
from keras_transformer.transformer import Transformer

MAX_INPUT_TOKENS = 1024
MAX_BEAMS = 256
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


class TooLongError(InputError):
    """A text is over the input limit. `line` counts from 1."""

    def __init__(self, line: int, limit: int, side: str = "input") -> None:
        super().__init__(line, limit, side)
        self.line, self.limit, self.side = line, limit, side

    def __str__(self) -> str:
        return (
            f"Line {self.line} of the {self.side} is longer than the limit of {self.limit} tokens. "
            "Split it into sentences, or have it cut with --truncate."
        )


class Translator:
    """Translates, scores and evaluates text, and is what a model folder stores.

    Args:
        model: A `Transformer`. Its weights are used as they are at each call.
        tokenizer: The tokenizer that it was trained with.
        num_beams: The default number of beams, which the exports use too.
        length_penalty: Likewise, the exponent of the length penalty.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        *,
        num_beams: int = 4,
        length_penalty: float = 0.6,
    ) -> None:
        if model.vocabulary_size != tokenizer.vocabulary_size:
            raise InputError(
                f"`tokenizer` has {tokenizer.vocabulary_size} pieces, "
                f"but `model` has a vocabulary of {model.vocabulary_size}."
            )
        check_search(num_beams, length_penalty)
        self._model, self._tokenizer = model, tokenizer
        self.num_beams = num_beams
        self.length_penalty = length_penalty
        self._suppressed_token_ids = [UNKNOWN_ID, *tokenizer._control_byte_ids()]
        self._runner = Runner(model, self._suppressed_token_ids)

    @classmethod
    def load(cls, folder: PathLike) -> "Translator":
        """Opens a model or training folder. No code in it is run."""
        model, tokenizer, search = read_model_folder(Path(folder))
        return cls(model, tokenizer, **search)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes a model folder, with float32 weights and no optimizer."""
        if has_content(Path(folder)) and not overwrite:
            raise InputError(f"{folder} is not empty. Pass overwrite=True to write into it.")
        search = {"num_beams": self.num_beams, "length_penalty": self.length_penalty}
        write_model_folder(Path(folder), self.model, self.tokenizer, search)

    @property
    def model(self) -> Transformer:
        return self._model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def max_input_tokens(self) -> int:
        """1,024, or less if the model has learned fewer positions."""
        learned = self.model.positions == "learned"
        return min(MAX_INPUT_TOKENS, self.model.max_length - 1) if learned else MAX_INPUT_TOKENS

    def translate(
        self,
        texts: Iterable[str],
        num_beams: int | None = None,
        *,
        length_penalty: float | None = None,
        truncate: bool = False,
    ) -> list[str]:
        """One translation for each text, in order. Only a blank text gives an empty one.

        A text over `max_input_tokens` is refused before any work, or cut with `truncate`.
        """
        lists = self.translate_n_best(
            texts, 1, num_beams=num_beams, length_penalty=length_penalty, truncate=truncate
        )
        return [best.text for (best,) in lists]

    def translate_n_best(
        self,
        texts: Iterable[str],
        n_best: int,
        *,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        truncate: bool = False,
    ) -> list[list[Hypothesis]]:
        """Up to `n_best` (text, score) for each text, best first. A blank text has one, empty."""
        check_at_least(1, n_best=n_best)
        num_beams = max(self.num_beams, n_best) if num_beams is None else num_beams
        length_penalty = self.length_penalty if length_penalty is None else length_penalty
        check_search(num_beams, length_penalty)
        if n_best > num_beams:
            raise InputError(f"`n_best` is {n_best}, but `num_beams` is only {num_beams}.")
        texts = _as_list(texts)
        sources = self._encode(texts, truncate)
        results = [[Hypothesis(NO_TRANSLATION if text.strip() else "", 0.0)] for text in texts]
        filled = [index for index, source in enumerate(sources) if source]
        searched = self._runner.search([sources[i] for i in filled], num_beams, length_penalty)
        for position, token_ids, scores in searched:
            decoded = self.tokenizer.decode(token_ids[:n_best].tolist())
            results[filled[position]] = [
                Hypothesis(text.strip() or NO_TRANSLATION, float(score))
                for rank, (text, score) in enumerate(zip(decoded, scores, strict=False))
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

    def evaluate(
        self,
        sources: Iterable[str],
        references: Iterable[str],
        *,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        truncate: bool = False,
    ) -> Evaluation:
        """Translates `sources`, and gives BLEU, chrF and the perplexity of the references."""
        sources, references = _as_list(sources), _as_list(references)
        if not sources:
            raise InputError("There is no text to evaluate.")
        totals, lengths = self._log_probabilities(sources, references, truncate)
        translations = self.translate(
            sources, num_beams, length_penalty=length_penalty, truncate=truncate
        )
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(-totals.sum() / lengths.sum()))
        return evaluate_translations(translations, references, perplexity)

    def attention(self, source: str, target: str | None = None) -> AttentionMaps:
        """Where the model looks while it produces `target`, by default its own translation."""
        source_ids = self._encode(_as_list([source]))
        if not source_ids[0]:
            raise InputError("There is no text to show the attention of.")
        target = self.translate([source])[0] if target is None else target
        target_ids = self._encode(_as_list([target]), truncate=True)
        inputs, labels = teacher_forcing(padded(source_ids), padded(target_ids))
        scores = self.model.attention_scores(inputs)
        return AttentionMaps(
            self.tokenizer._readable_pieces(inputs["encoder_token_ids"][0]),
            self.tokenizer._readable_pieces(labels[0]),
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
        rows = self.tokenizer._encode_start(texts, limit)
        for line, (text, row) in enumerate(zip(texts, rows, strict=True), 1):
            if not truncate and (len(row) > limit or len(text) > limit * MAX_CHARACTERS_PER_TOKEN):
                raise TooLongError(line, limit, side)
        return [row[:limit] for row in rows]


def check_search(num_beams: int, length_penalty: float) -> None:
    check_at_least(1, num_beams=num_beams)
    check_number(1, below=MAX_BEAMS + 1, num_beams=num_beams)
    check_number(0, below=10, length_penalty=length_penalty)


def _as_list(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise InputError("Expected a list of strings, but got one string. Put it in a list.")
    texts = list(texts)
    for line, text in enumerate(texts, 1):
        if not isinstance(text, str) or _SURROGATE.search(text):
            raise InputError(f"Text {line} must be a valid Unicode string, but is {text!a:.60}.")
    return texts
