"""All that a search follows: the user's options, and the model's special tokens."""

import dataclasses
import math
import numbers
from typing import Any, Self

import numpy as np
from keras import ops

from keras_transformer.backend.basics import Index, Tensor
from keras_transformer.backend.compiling import rounded_up
from keras_transformer.errors import InputError, check_at_least, check_number, check_positive

NO_TOKEN = -1
MAX_NEW_TOKENS = 65_536
MAX_PROMPT_TOKENS = 16_384  # Reading so many takes a gigabyte of scores for each head.

# The fields that shape no tensor and choose no branch, with their dtypes
_NUMBERS = {
    "max_new_tokens": "int32",
    "length_penalty": "float32",
    "repetition_penalty": "float32",
    "temperature": "float32",
    "top_k": "int32",
    "top_p": "float32",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingConfig:
    """An option has the name and the value here that it has as an argument."""

    # In a compiled search these are tensors, so that new values need no new program.
    max_new_tokens: Any = None
    length_penalty: Any = 0.0
    repetition_penalty: Any = 1.0
    temperature: Any = None  # None takes the likeliest token.
    top_k: Any = None
    top_p: Any = None
    all_greedy: Any = None  # Where each row has its own temperature: whether none of them draws

    num_beams: int = 1
    no_repeat_ngram_size: int = 0
    end_token_id: int | None = None
    other_end_ids: tuple[int, ...] = ()  # Which end greedy search and sampling too
    pad_token_id: int = 0  # Follows the end token
    suppressed_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0  # Before the end token
    force_end: bool = False  # The last token within the limit is the end token.
    early_stopping: bool = False  # Stop once enough beams have ended, whatever the others promise.
    free_tokens: int = 0  # So many at the start of the prefix add nothing to a score.
    drafts: bool = False  # A row that is alone may check several tokens a step.
    candidates: int | None = None  # A fixed size that holds `top_k`
    room: int | None = None  # A fixed size that holds `max_new_tokens`, for XLA

    @property
    def length(self) -> Index:
        """Of the array of new tokens."""
        return self.room or self.max_new_tokens

    @property
    def penalizes_repeats(self) -> bool:
        penalty = self.repetition_penalty
        return not isinstance(penalty, numbers.Real) or penalty != 1

    def is_end(self, token_ids: Tensor) -> Tensor:
        """Whether each of the ids ends greedy search or sampling."""
        ends = [NO_TOKEN if self.end_token_id is None else self.end_token_id, *self.other_end_ids]
        return ops.any(ops.equal(ops.expand_dims(token_ids, -1), np.array(ends, "int32")), axis=-1)

    def checked(self) -> Self:
        """For a search whose arguments come straight from its caller."""
        for name in ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size"):
            if getattr(self, name) is None:
                raise InputError(f"`{name}` needs a value, such as {getattr(type(self), name)}.")
        check_at_least(1, num_beams=self.num_beams, max_new_tokens=self.max_new_tokens)
        check_number(1, below=MAX_NEW_TOKENS + 1, max_new_tokens=self.max_new_tokens)
        check_at_least(0, no_repeat_ngram_size=self.no_repeat_ngram_size)
        check_at_least(0, end_token_id=self.end_token_id)
        check_number(0, length_penalty=self.length_penalty)
        check_positive(repetition_penalty=self.repetition_penalty)
        return self

    def sampling(self, temperature: float | None, top_k: int | None, top_p: float | None) -> Self:
        """The same, but each token is drawn at random."""
        check_positive(temperature=temperature, top_p=top_p)
        check_at_least(1, top_k=top_k)
        if top_p is not None and top_p > 1:
            raise InputError(f"`top_p` must be at most 1, but is {top_p}.")
        if self.num_beams > 1:
            raise InputError("Sampling follows one continuation: leave `num_beams` out.")
        top_k = top_k and min(top_k, 2**24)  # More than any vocabulary, and exact in float32
        candidates = top_k and max(64, 2 ** math.ceil(math.log2(top_k)))
        return dataclasses.replace(
            self, temperature=temperature or 1.0, top_k=top_k, top_p=top_p, candidates=candidates
        )

    def without_numbers(self, fixed_shapes: bool) -> tuple[Self, np.ndarray]:
        """What decides the ops of a program, and one row of numbers for its input."""
        room = rounded_up(self.max_new_tokens) if fixed_shapes and self.max_new_tokens else None
        blanks: dict[str, Any] = dict.fromkeys(filter(self._is_used, _NUMBERS), 0)
        row = np.array([[getattr(self, name) or 0 for name in _NUMBERS]], "float32")
        return dataclasses.replace(self, room=room, **blanks), row

    def with_numbers(self, row: Tensor) -> Self:
        """Undoes `without_numbers`, inside the program."""
        tensors = {
            name: ops.cast(row[0, column], dtype)
            for column, (name, dtype) in enumerate(_NUMBERS.items())
            if self._is_used(name)
        }
        return dataclasses.replace(self, **tensors)

    def _is_used(self, name: str) -> bool:
        if name == "repetition_penalty":
            return self.penalizes_repeats
        return getattr(self, name) is not None


def check_input_length(name: str, token_ids: Tensor) -> None:
    if isinstance(length := token_ids.shape[1], int) and length > MAX_PROMPT_TOKENS:
        raise InputError(
            f"`{name}` has rows of {length:,} tokens, but a search reads at most "
            f"{MAX_PROMPT_TOKENS:,}."
        )
