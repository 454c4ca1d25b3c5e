"""What a chat template writes round the messages, learned by rendering short conversations.

No Jinja runs in a graph. But most templates write each content once, perhaps trimmed, and between
two contents a text that depends only on the kinds of those two messages. A kind is a role and a
place, such as "the last message of the user". A layout is the table of those texts.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_transformer.errors import InputError
from keras_transformer.tasks.generate.chat import ChatTemplate
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer

ROLES = ("system", "user", "assistant")
SYSTEM, USER, ASSISTANT = range(len(ROLES))
EDGE = 8 * len(ROLES)  # The kind of what comes before the first message, and after the last
PAIRS = 2 * (EDGE + 1) ** 2

# Numbered stand-ins for the contents, between two rare spaces that show any trimming. The other
# characters are for private use, so that no template holds them.
_CONTENT = re.compile("(\u2003?)\U0010fff0([0-9]+)\U0010fff1(\u2002?)")
DATE = re.compile("\U0010fff2(.*?)\U0010fff3", re.DOTALL)  # Round the format of a date


def kind_of(role: Any, is_first: Any, is_last: Any, is_last_question: Any) -> Any:
    """For whole numbers, or tensors of them."""
    return 8 * role + 4 * is_first + 2 * is_last + is_last_question


def pair_of(has_system: Any, before: Any, after: Any) -> Any:
    """A number below `PAIRS` for two kinds that are written one after the other."""
    return (has_system * (EDGE + 1) + before) * (EDGE + 1) + after


class Frame(NamedTuple):
    """What stands before a content, and whether that content loses its white space."""

    text: str
    trims_start: bool = False
    trims_end: bool = False


@dataclasses.dataclass
class Layout:
    """A conversation that has a pair without a frame is one that the template refuses.

    Attributes:
        frames: By `pair_of`. Any date stands in them as `DATE` finds it.
        moves_system: Whether a leading system message is written before the user's last message.
    """

    frames: dict[int, Frame]
    moves_system: bool


def short_orders() -> list[tuple[int, ...]]:
    """Orders of roles that between them have every pair, also where the roles must alternate."""
    free = (itertools.product(range(len(ROLES)), repeat=count) for count in range(1, 5))
    turns = (USER, ASSISTANT) * 3
    alternating = ((SYSTEM,) * lead + turns[:count] for lead in (0, 1) for count in (4, 5, 6))
    return [*itertools.chain(*free), *alternating]


def as_messages(roles: Iterable[int], contents: Iterable[str]) -> list[dict[str, str]]:
    return [{"role": ROLES[a], "content": b} for a, b in zip(roles, contents, strict=False)]


def learned_layout(tokenizer: JsonTokenizer, orders: Iterable[Sequence[int]]) -> Layout:
    """It is a guess, which holds only if the graph then gives Python's ids on probes."""
    template = ChatTemplate(tokenizer, strftime_now="\U0010fff2{}\U0010fff3".format)
    layout, refusals = Layout({}, False), []
    for roles in orders:
        contents = (f"\u2003\U0010fff0{place}\U0010fff1\u2002" for place in range(len(roles)))
        try:
            text = template.prompt(as_messages(roles, contents))
        except InputError as error:
            refusals.append(error)
            continue
        places = [int(found[2]) for found in _CONTENT.finditer(text)]
        if sorted(places) != list(range(len(roles))):
            raise InputError(f"With the roles {_names(roles)}, it does not write each text once.")
        layout.moves_system |= places[0] != 0
        for pair, frame in zip(_pairs(roles, places), _frames(text), strict=True):
            if layout.frames.setdefault(pair, frame) != frame:
                raise InputError(
                    f"With the roles {_names(roles)}, it writes {frame.text!a:.80} where it "
                    f"otherwise writes {layout.frames[pair].text!a:.80}."
                )
    if not layout.frames:
        raise refusals[0]
    return layout


def _pairs(roles: Sequence[int], places: list[int]) -> Iterator[int]:
    """For the messages at these places, which are in the order in which they are written."""
    question = max((place for place, role in enumerate(roles) if role == USER), default=None)
    kinds = [kind_of(roles[n], n == 0, n == len(roles) - 1, n == question) for n in places]
    for before, after in itertools.pairwise([EDGE, *kinds, EDGE]):
        yield pair_of(roles[0] == SYSTEM, before, after)


def _frames(text: str) -> Iterator[Frame]:
    start = 0
    for found in _CONTENT.finditer(text):
        yield Frame(text[start : found.start()], not found[1], not found[3])
        start = found.end()
    yield Frame(text[start:])


def _names(roles: Sequence[int]) -> str:
    return ", ".join(ROLES[role] for role in roles)
