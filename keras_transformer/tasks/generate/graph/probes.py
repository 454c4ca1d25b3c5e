"""Trying a template's layout on probe conversations: the graph must give the ids of Python."""

import datetime
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_transformer.errors import InputError
from keras_transformer.tasks.generate.chat import ChatTemplate
from keras_transformer.tasks.generate.graph.conversations import Conversations
from keras_transformer.tasks.generate.graph.layout import (
    ASSISTANT,
    ROLES,
    SYSTEM,
    USER,
    as_messages,
    learned_layout,
    short_orders,
)
from keras_transformer.tasks.generate.graph.template import GraphTemplate
from keras_transformer.tasks.generate.messages import REASONING_KEYS
from keras_transformer.tokenizers.graph.json_tokenizer import GraphJsonTokenizer
from keras_transformer.tokenizers.graph.probes import probe_texts

_Probe = list[dict[str, Any]]

_TURNS = (USER, ASSISTANT)
# A probe text is every message of each of these.
_ORDERS = ((USER,), (SYSTEM, *_TURNS, USER), _TURNS * 2)
_MOST_CONTROLS, _LONGEST_HINT = 8, 80
_MOST_MESSAGES, _MOST_CHARACTERS = 1000, 100_000


def for_questions(template: ChatTemplate, tokenizer: GraphJsonTokenizer) -> GraphTemplate:
    """It takes one message from the user. An `InputError` says what the template does beyond."""
    chats = [as_messages([USER], [text]) for text in _texts(template)]
    return _checked(template, tokenizer, [(USER,)], chats + [_long_message(template, (USER,))])


def for_conversations(template: ChatTemplate, tokenizer: GraphJsonTokenizer) -> GraphTemplate:
    """The same for any messages of the `ROLES`."""
    if _is_read(template, "a_key_that_it_does_not_name", "a"):
        raise InputError("It writes whatever keys a message has.")
    texts = _texts(template)
    chats = [as_messages(roles, itertools.repeat(text)) for text in texts for roles in _ORDERS]
    chats += [_long_message(template, roles) for roles in _ORDERS]
    chats += [as_messages(roles, map(str, itertools.count())) for roles in _long_orders(template)]
    return _checked(template, tokenizer, short_orders(), chats)


def refused_keys(template: ChatTemplate) -> tuple[set[str], set[str]]:
    """The keys of a message that may change the prompt: always, and unless their list is empty."""
    named = {each for each in template.mentions() if isinstance(each, str)} - {"role", "content"}
    if named.intersection(REASONING_KEYS):
        named.update(REASONING_KEYS)
    if _is_read(template, "tool_calls", []):
        return named | {"tool_calls"}, set()
    return named - {"tool_calls"}, {"tool_calls"}


def _checked(
    template: ChatTemplate,
    tokenizer: GraphJsonTokenizer,
    orders: Sequence[Sequence[int]],
    chats: list[_Probe],
) -> GraphTemplate:
    graph = GraphTemplate(template, learned_layout(template.tokenizer, orders), tokenizer)
    # On another day, so that a template which keeps today's date is found out.
    day = datetime.datetime.now().replace(hour=12) + datetime.timedelta(days=400)
    python = ChatTemplate(template.tokenizer, day.strftime)
    prompts = graph.encode(_as_tensors(chats), tf.constant(day.timestamp(), tf.float64))
    found = zip(prompts.token_ids.to_list(), prompts.errors.numpy(), strict=True)
    for chat, (token_ids, error) in zip(chats, found, strict=True):
        if (None if error else token_ids) != _unless_refused(python.encode, chat):
            raise InputError(
                "It does more than put fixed text round each message, as it shows on "
                f"{[tuple(each.values()) for each in chat]!a:.200}."
            )
    return graph


def _texts(template: ChatTemplate) -> list[str]:
    """A template that looks for something in a message, such as "</think>", has to spell it."""
    controls = [{"content": name} for name in list(template.controls)[:_MOST_CONTROLS]]
    hints = [a for a in template.mentions() if isinstance(a, str) and len(a) <= _LONGEST_HINT]
    around = (f"{first} a {second}" for first, second in itertools.pairwise(["", *hints, ""]))
    return list(dict.fromkeys([*probe_texts(controls), *hints, *around]))


def _largest_number(template: ChatTemplate) -> int:
    """Any limit that a template puts on the messages or their length is among its constants."""
    return max((each for each in template.mentions() if isinstance(each, int)), default=0)


def _long_message(template: ChatTemplate, roles: Sequence[int]) -> _Probe:
    size = min(_largest_number(template), _MOST_CHARACTERS) + 300  # Jinja's `truncate` keeps 255.
    return as_messages(roles, itertools.repeat("a b " * (size // 4)))


def _long_orders(template: ChatTemplate) -> Iterator[Sequence[int]]:
    chance, most = random.Random(0), min(_largest_number(template), _MOST_MESSAGES) + 4
    for lead, end in itertools.product(((), (SYSTEM,)), ((), (USER,))):
        yield lead + _TURNS * most + end
    for _ in range(30):  # Turns with a few roles out of place
        roles = [SYSTEM] * chance.randrange(2) + [*_TURNS * 4][: chance.randint(1, 8)]
        for _ in range(chance.randint(1, 3)):
            roles[chance.randrange(len(roles))] = chance.randrange(len(ROLES))
        yield roles


def _is_read(template: ChatTemplate, key: str, value: Any) -> bool:
    """Whether the prompt changes if each message has that key."""
    prompt = ChatTemplate(template.tokenizer, str).prompt  # With a clock that stands still
    chats = [as_messages(roles, itertools.repeat("a")) for roles in _ORDERS]
    changed = [[message | {key: value} for message in chat] for chat in chats]
    before, after = ([_unless_refused(prompt, chat) for chat in each] for each in (chats, changed))
    return before != after


def _unless_refused(function: Callable[[_Probe], Any], chat: _Probe) -> Any:
    try:
        return function(chat)
    except InputError:
        return None


def _as_tensors(chats: list[_Probe]) -> Conversations:
    messages = [(row, message) for row, chat in enumerate(chats) for message in chat]
    return Conversations(
        rows=tf.constant([row for row, _ in messages]),
        roles=tf.constant([ROLES.index(message["role"]) for _, message in messages]),
        contents=tf.constant([message["content"] for _, message in messages]),
        errors=tf.constant([""] * len(chats)),
    )
