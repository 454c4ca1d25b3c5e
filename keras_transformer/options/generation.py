"""The settings by which a language model writes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from keras_transformer.errors import (
    InputError,
    check_at_least,
    check_choice,
    check_number,
    check_positive,
)
from keras_transformer.options.groups import check_keywords, given_options

SEEDS = 2**32
HOTTEST = 1000
_MOST_NEW_TOKENS = 65_536


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """How a generator writes. Each is a keyword argument, a flag, and a setting of its folder.

    Attributes:
        max_new_tokens: The most tokens to add. The end of the context may come sooner.
        temperature: 0 takes the likeliest token. Above 0, each is drawn at random.
        top_k: Draw among so many likeliest tokens, or with 0 among all.
        top_p: Draw among the fewest tokens that hold this share of the probability.
        repetition_penalty: Above 1, the tokens of the prompt and the output become less likely.
        no_repeat_ngram_size: Above 0, no run of so many tokens comes twice.
        stop: One or more strings, which may spell control tokens. The text ends before the first.
        seed: Fixes the draws. A prompt that comes again in one call gets the next seed.
        draft: With "prompt", one step checks several tokens that are copied from earlier in the
            text. The output is the same, and on a CPU comes sooner where it repeats itself. "auto"
            does so unless the model has 16 bits or fewer, where rounding would change the output.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    stop: tuple[str, ...] = ()
    seed: int | None = None
    draft: Literal["auto", "none", "prompt"] = "auto"

    def __post_init__(self) -> None:
        check_at_least(1, max_new_tokens=self.max_new_tokens)
        check_at_least(0, top_k=self.top_k, seed=self.seed)
        check_at_least(0, no_repeat_ngram_size=self.no_repeat_ngram_size)
        check_number(1, below=_MOST_NEW_TOKENS + 1, max_new_tokens=self.max_new_tokens)
        check_number(0, below=65, no_repeat_ngram_size=self.no_repeat_ngram_size)
        check_number(0, below=SEEDS, seed=self.seed)
        check_number(0, below=HOTTEST, temperature=self.temperature)
        check_positive(top_p=self.top_p, repetition_penalty=self.repetition_penalty)
        check_choice("draft", self.draft, ("auto", "none", "prompt"))
        if self.top_p > 1:
            raise InputError(f"`top_p` must be at most 1, but is {self.top_p}.")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(a, str) and a for a in stop):
            raise InputError(f"`stop` must be strings that are not empty, but is {stop!r:.80}.")
        object.__setattr__(self, "stop", tuple(stop))

    def overridden(self, **changes: Any) -> "GenerationOptions":
        """With the changes that are not None. To narrow the draws is to ask for sampling."""
        check_keywords("generate", changes, GenerationOptions)
        given = given_options(changes)
        if not self.temperature and (given.get("top_k", 0) != 0 or given.get("top_p", 1) != 1):
            given.setdefault("temperature", 1.0)
        return dataclasses.replace(self, **given)
