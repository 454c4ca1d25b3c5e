"""What a translator does to text before and after the model sees it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import regex

from keras_transformer_runtime.errors import InputError, check_type
from keras_transformer_runtime.options import option
from keras_transformer_runtime.text.glossary import checked_terms, read_glossary


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions:
    """Each field is an argument of `Translator` and its methods, and a setting of its folder."""

    prefix: str = option("", "Put before each source sentence, as T5 needs.")
    split_sentences: bool = option(False, "Translate a line sentence by sentence.")
    source_language: str = option("en", "The language whose abbreviations end no sentence.")
    protect: bool = option(
        False, "Keep placeholders, tags, links, code, emoji and numbers, and mend capitals."
    )
    protect_patterns: Sequence[str] = option((), "Regular expressions for more text to keep.")
    glossary: Mapping[str, str] | Iterable[tuple[str, str]] | os.PathLike | str | None = option(
        None, "Fixed translations of terms: pairs, or a file with two columns."
    )

    def __post_init__(self) -> None:
        check_type(str, prefix=self.prefix, source_language=self.source_language)
        check_type(bool, split_sentences=self.split_sentences, protect=self.protect)
        if isinstance(self.protect_patterns, str) or not isinstance(
            self.protect_patterns, Sequence
        ):
            raise InputError("`protect_patterns` must be a list of regular expressions.")
        for pattern in self.protect_patterns:
            try:
                regex.compile(pattern)
            except (regex.error, TypeError) as error:
                raise InputError(
                    f"{pattern!r:.80} in `protect_patterns` is faulty: {error}."
                ) from None
        object.__setattr__(self, "protect_patterns", tuple(self.protect_patterns))
        if self.glossary is not None:
            is_file = isinstance(self.glossary, str | os.PathLike)
            terms = (read_glossary if is_file else checked_terms)(self.glossary)  # type: ignore[arg-type]
            object.__setattr__(self, "glossary", terms)

    @property
    def terms(self) -> dict[str, str]:
        return self.glossary if isinstance(self.glossary, dict) else {}

    def overridden(self, changes: dict[str, Any]) -> "TextOptions":
        """Takes its own options out of `changes`, and applies those that are not None."""
        own = {name: changes.pop(name, None) for name in vars(self)}
        given = {name: value for name, value in own.items() if value is not None}
        return dataclasses.replace(self, **given) if given else self
