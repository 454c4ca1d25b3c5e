"""One prompt's output as it grows: when it ends, and how much of its text is final."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

_MARKS = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(eq=False)
class Completion:
    """An engine reads `prompt`, and calls `add` with each new token until it is `done`.

    Attributes:
        prompt: Its ids.
        limit: The most tokens to add.
        seed: Of its draws, from 0 to 2**32 - 1.
        end_token_ids: Any of these ends it.
        stop: So does any of these strings, which is then left out of the text.
        controls: By id, the control tokens that those strings spell. Such a token has no text, but
            a stop string matches it.
        decode: From ids to their text.
        lead: Ids of any whole text. New ids are decoded after these, since a tokenizer may drop
            the space that starts a text.
        starts_text: Whether such a space is to be dropped, as that of an answer is.
        memory: In a chat, where an engine may keep its cache for the next turn.
    """

    prompt: list[int]
    limit: int
    seed: int
    end_token_ids: Collection[int]
    stop: Sequence[str]
    controls: Mapping[int, str]
    decode: Callable[[list[int]], str]
    lead: list[int]
    starts_text: bool = False
    memory: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.token_ids: list[int] = []
        self.ended_by: Literal["token", "stop", "limit"] | None = None
        self._unread: list[int] = []  # Ids whose last character is not yet whole
        self._held = ""  # Text that may prove to be the start of a stop string
        self._final: list[str] = []
        # Until text is final, each such token stands in it as a surrogate, which no text holds.
        self._marks = {token_id: chr(0xD800 + n) for n, token_id in enumerate(self.controls)}
        marked = list(self.stop)
        for token_id, spelled in self.controls.items():
            marked = [stop.replace(spelled, self._marks[token_id]) for stop in marked]
        self._stops = {*self.stop, *marked}

    @property
    def done(self) -> bool:
        return self.ended_by is not None

    def add(self, token_id: int) -> None:
        if self.done:
            return
        self.token_ids.append(token_id)
        if token_id in self.end_token_ids:
            self.ended_by = "token"
        else:
            self._unread.append(token_id)
            self.ended_by = "limit" if len(self.token_ids) >= self.limit else None
        mark = self._marks.get(token_id, "")
        text = self._held + self._whole_characters(self.done or bool(mark)) + mark
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.ended_by, text = "stop", text[: min(starts)]
        count = len(text) if self.done else _sure_length(text, self._stops)
        self._final.append(_MARKS.sub("", text[:count]))
        self._held = text[count:]

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        text, self._final = "".join(self._final), []
        return text

    def _whole_characters(self, is_complete: bool) -> str:
        lead = [] if self.starts_text else self.lead
        text = self.decode(lead + self._unread)[len(self.decode(lead)) :]
        if text.endswith("\ufffd") and not is_complete:
            return ""
        self._unread, self.starts_text = [], False
        return text


def _sure_length(text: str, stops: Collection[str]) -> int:
    """How much of a text comes before anything that could grow into a stop string."""
    starts = range(max(len(text) - max(map(len, stops), default=0), 0), len(text))
    return next((n for n in starts if any(stop.startswith(text[n:]) for stop in stops)), len(text))
