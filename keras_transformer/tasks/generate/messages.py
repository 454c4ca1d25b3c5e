"""What a caller gives to a chat template, checked and reduced to JSON's types."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.tokenizers.vocabulary import without_surrogates

Message = Mapping[str, Any]  # "role", "content", and whatever else a template reads

# Transformers' names for a message's reasoning, the usual one first
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

DEEPEST = 64
TEXT_PARTS = (None, "text", "input_text", "output_text")


class NoContent(str):
    """The content of a message that only calls tools. A template sees no such key."""


def checked_messages(messages: Any, name: str) -> list[dict[str, Any]]:
    """Each has a text as its "content", and no key that is None. `name` says whose they are."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f'{name} must be a list of {{"role": ..., "content": ...}}, but is '
            f"{as_json(messages, name)!r:.80}."
        )
    checked = []
    for number, message in enumerate(as_json(messages, name), 1):
        given = message if isinstance(message, dict) else {}
        fields = {key: value for key, value in given.items() if value is not None}
        role, content = fields.get("role"), fields.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if content is None and (fields.get("tool_calls") or reasoning_of(fields)):
            content = NoContent()
        if not (isinstance(role, str) and role.isidentifier() and isinstance(content, str)):
            raise InputError(
                f'{name}: message {number} needs a "role", such as "user", and a "content" that '
                f"is text, but is {message!r:.80}."
            )
        if not isinstance(fields.get("tool_calls") or [], list):
            raise InputError(f'{name}: the "tool_calls" of message {number} must be a list.')
        if calls := fields.get("tool_calls"):
            fields["tool_calls"] = [_with_arguments(a, f"{name}: message {number}") for a in calls]
        checked.append(fields | {"content": content})
    return checked


def checked_tools(tools: Any, name: str = "`tools`") -> list[dict[str, Any]] | None:
    tools = as_json(tools, name)
    if tools is None or (isinstance(tools, list) and all(isinstance(a, dict) for a in tools)):
        return tools
    raise InputError(
        f'{name} must be a list of JSON schemas, such as {{"type": "function", "function": ...}}, '
        f"but is {tools!r:.80}."
    )


def checked_arguments(arguments: Any, name: str = "`template_arguments`") -> dict[str, Any]:
    arguments = {} if arguments is None else as_json(arguments, name)
    if not isinstance(arguments, dict):
        raise InputError(f"{name} must be a dictionary, but is {arguments!r:.80}.")
    return arguments


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)


def as_json(value: Any, name: str, depth: int = 0) -> Any:
    """A copy in JSON's types. As in Transformers, any other object becomes its type's name."""
    if depth > DEEPEST:
        raise InputError(f"{name} is nested more than {DEEPEST} deep.")
    if value is None or type(value) in (bool, int, float, NoContent):
        return value
    if isinstance(value, str):
        return without_surrogates(str.__str__(value))
    if isinstance(value, Mapping):
        keys = (key if type(key) in (str, int) else str(key) for key in value)
        return dict(zip(keys, as_json(list(value.values()), name, depth), strict=True))
    if isinstance(value, list | tuple):
        return [as_json(each, name, depth + 1) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        return as_json(value.tolist(), name, depth + 1)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return as_json(fields, name, depth)
    if callable(getattr(value, "model_dump", None)):  # Pydantic's, as OpenAI's client returns
        return as_json(value.model_dump(), name, depth + 1)
    return f"<{type(value).__name__}>"


def _with_arguments(call: Any, name: str) -> Any:
    """OpenAI spells a call's arguments as JSON, which a template would quote a second time."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _with_arguments(call["function"], name)}
    if not (isinstance(call, dict) and isinstance(spelled := call.get("arguments"), str)):
        return call
    try:
        arguments = json.loads(spelled.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f'{name} has the "arguments" {spelled!r:.80}, which are no JSON object.')
    return call | {"arguments": as_json(arguments, name)}


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and part.get("type") in TEXT_PARTS
