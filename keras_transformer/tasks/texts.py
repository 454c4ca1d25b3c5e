"""The texts that a task is given: checking them, and warning about one of them."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping

from keras_transformer.errors import InputError
from keras_transformer.tokenizers.vocabulary import without_surrogates


def strings(name: str, texts: Iterable[str]) -> list[str]:
    """The argument `name` as a list. Bytes are read as UTF-8, with U+FFFD for what is not text."""
    if isinstance(texts, Mapping) or getattr(texts, "ndim", 1) > 1:
        raise InputError(
            f"`{name}` must be a list of strings, but is a {type(texts).__name__} with keys or "
            "columns. Pass its values, or the one column that has the texts."
        )
    if isinstance(texts, set | frozenset):
        raise InputError(f"`{name}` must be a list, since the answers come in its order.")
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(f"`{name}` must be a list of strings, but is {texts!r:.80}.")
    found = [text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts]
    for number, text in enumerate(found, 1):
        if not isinstance(text, str):
            raise InputError(f"`{name}` must be strings, but number {number} is {text!r:.80}.")
    return list(map(without_surrogates, found))


class LineWarning(UserWarning):
    """Something in a line could not be carried into its translation. `line` counts from 1."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line, self.message = line, message

    def __str__(self) -> str:
        return f"Line {self.line}: {self.message}"


@contextlib.contextmanager
def lines_counted_from(lines_before: int) -> Iterator[None]:
    """For a part of a longer text, so that its warnings name the lines of the whole."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        for warning in (each.message for each in caught):
            if isinstance(warning, LineWarning):
                warning = LineWarning(lines_before + warning.line, warning.message)
            warnings.warn(warning, stacklevel=3)
