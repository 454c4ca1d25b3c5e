"""Conversations as flat vectors, and reading them from JSON as `checked_messages` does."""

from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.tasks.generate.graph.json_values import JsonValues, parsed
from keras_transformer.tasks.generate.graph.layout import ROLES, USER
from keras_transformer.tasks.generate.messages import DEEPEST, TEXT_PARTS
from keras_transformer.tokenizers.graph.strings import count_by_row, joined, places_in_rows
from keras_transformer.tokenizers.graph.vectors import places_of

_NO_JSON = f"The messages are not valid JSON, or are nested more than {DEEPEST} deep."
_NO_LIST = 'The messages must be a list of {"role": ..., "content": ...}, with at least one.'
_INCOMPLETE = ' needs a "role", such as "user", and a "content" that is text.'
_KNOWN_ROLES = f', but a SavedModel knows only "{ROLES[0]}", "{ROLES[1]}" and "{ROLES[2]}".'
_NOT_FOLLOWED = ", which a SavedModel cannot put into the prompt."


class Conversations(NamedTuple):
    """The first three have an entry for each message. A row that has an error has no messages."""

    rows: Tensor
    roles: Tensor  # Places in `ROLES`
    contents: Tensor
    errors: Tensor  # For each row


def questions(texts: Tensor) -> Conversations:
    """Each text as one message from the user."""
    rows = tf.range(tf.size(texts))
    return Conversations(rows, tf.zeros_like(rows) + USER, texts, tf.zeros_like(texts))


def read_conversations(
    texts: Tensor, refused_keys: Collection[str], refused_unless_empty: Collection[str]
) -> Conversations:
    """From a JSON list of messages for each row.

    Args:
        texts: A vector of valid UTF-8.
        refused_keys: A message may have these only as null. Any other key is ignored.
        refused_unless_empty: It may have these as null, or as an empty list.
    """
    values, is_json = parsed(texts)
    outermost = places_of(tf.equal(values.parents, values.nothing) & tf.equal(values.kinds, "["))
    messages, _ = values.inside(outermost)
    rows = tf.gather(values.rows, messages)

    role = values.member(messages, "role")
    name = tf.gather(values.texts, role)
    is_role = tf.equal(name[:, None], ROLES)
    contents, has_text = _contents(values, values.member(messages, "content"))
    key = _refused_key(values, messages, refused_keys, refused_unless_empty)
    faults = tf.where(has_text, "", _INCOMPLETE)
    faults = tf.where(tf.equal(key, ""), faults, " has " + _quoted(key) + _NOT_FOLLOWED)
    unknown = " has the role " + _quoted(name) + _KNOWN_ROLES
    faults = tf.where(tf.reduce_any(is_role, 1), faults, unknown)
    faults = tf.where(values.are('"', role), faults, _INCOMPLETE)

    numbered = "Message " + tf.strings.as_string(places_in_rows(rows) + 1) + faults
    errors = first_flagged(numbered, tf.not_equal(faults, ""), rows, texts)
    errors = tf.where(count_by_row(tf.ones_like(rows), rows, texts) > 0, errors, _NO_LIST)
    errors = tf.where(is_json, errors, _NO_JSON)
    roles = tf.argmax(tf.cast(is_role, tf.int32), 1, tf.int32)
    kept = places_of(tf.equal(tf.gather(errors, rows), ""))
    rows, roles, contents = (tf.gather(each, kept) for each in (rows, roles, contents))
    return Conversations(rows, roles, contents, errors)


def first_flagged(strings: Tensor, flags: Tensor, owners: Tensor, like: Tensor) -> Tensor:
    """For each of `like`'s rows, the first of its strings whose flag is True, or else ""."""
    count = tf.size(strings)
    places = tf.where(flags, tf.range(count), count)
    firsts = tf.math.unsorted_segment_min(places, owners, tf.size(like))
    return tf.gather(tf.concat([strings, [""]], 0), tf.minimum(firsts, count))


def _contents(values: JsonValues, places: Tensor) -> tuple[Tensor, Tensor]:
    """The text of each content, and whether it is a string or a list of text parts."""
    parts, owners = values.inside(places)
    text, kind = values.member(parts, "text"), values.member(parts, "type")
    is_known = _is_among(tf.gather(values.texts, kind), [*filter(None, TEXT_PARTS)])
    is_text = values.are('"', text) & (is_known | values.are("n", kind))
    is_list = values.are("[", places) & tf.equal(count_by_row(~is_text, owners, places), 0)
    of_parts = joined(tf.gather(values.texts, text), owners, places)
    return tf.gather(values.texts, places) + of_parts, is_list | values.are('"', places)


def _refused_key(
    values: JsonValues, messages: Tensor, always: Collection[str], unless_empty: Collection[str]
) -> Tensor:
    """The first one of each message, or ""."""
    members, owners = values.inside(messages)
    keys = tf.gather(values.keys, members)
    # A list's first value comes right after it.
    holds_any = tf.equal(tf.gather(values.parents, members + 1), members)
    is_empty = values.are("[", members) & ~holds_any
    is_refused = _is_among(keys, always) | (_is_among(keys, unless_empty) & ~is_empty)
    return first_flagged(keys, is_refused & ~values.are("n", members), owners, messages)


def _is_among(strings: Tensor, choices: Collection[str]) -> Tensor:
    return tf.reduce_any(tf.equal(strings[:, None], tf.constant(sorted(choices), tf.string)), 1)


def _quoted(names: Tensor) -> Tensor:
    return '"' + tf.strings.substr(names, 0, 40, unit="UTF8_CHAR") + '"'
