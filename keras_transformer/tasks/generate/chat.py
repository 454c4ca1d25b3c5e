"""From messages to a model's ids, by its checkpoint's Jinja template."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.tasks.generate.messages import (
    REASONING_KEYS,
    Message,
    NoContent,
    checked_arguments,
    checked_messages,
    checked_tools,
    reasoning_of,
)
from keras_transformer.tasks.generate.sandbox import SandboxedTemplate
from keras_transformer.tokenizers.json_tokenizer import (
    CHAT_TEMPLATE_FILE,
    JSON_FILE,
    JsonTokenizer,
    content_of,
)

Tools = Sequence[Mapping[str, Any]]  # JSON schemas
Encoder = Callable[[str], list[int]]

_PRIVATE_USE = range(0xF0000, 0x110000)
_FAILS = "The model's chat template fails: {!r:.300}"
_LEFT_OUT = "The model's chat template does not write {}, so the model would never see that."
_PLAIN = r"""{% for message in messages %}
{{- message.role + ':\n' + message.content + eos_token -}}
{% endfor %}
{{- 'assistant:\n' if add_generation_prompt else '' -}}
"""


class ChatTemplate:
    """A tokenizer's template. A control token is one only where the template itself writes it.

    Args:
        tokenizer: It holds the template.
        strftime_now: From a format to the date that the template writes, in place of today's.
    """

    def __init__(
        self, tokenizer: JsonTokenizer, strftime_now: Callable[[str], str] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.functions = {"strftime_now": strftime_now} if strftime_now else {}
        added = tokenizer.library.get_added_tokens_decoder().items()
        self.controls = {token.content: number for number, token in added if token.special}
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def render(
        self,
        messages: Sequence[Message],
        *,
        asks_for_answer: bool = True,
        tools: Tools | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The chat as one text. If it `asks_for_answer`, that ends by opening the model's turn."""
        chat = Transcript(self, messages, tools, template_arguments)
        return chat.render(chat.messages, asks_for_answer).replace(chat.mark, "")

    def encode(
        self,
        messages: Sequence[Message],
        *,
        asks_for_answer: bool = True,
        tools: Tools | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that the model reads, in which control tokens that the messages spell are text.

        Args:
            messages: Each has a "role", a "content", and whatever else the template reads.
            asks_for_answer: Whether the ids end where the model is to write. That is in a new
                turn or, if the last message is the assistant's, at the end of that message.
            tools: The JSON schemas of the functions that the model may call.
            template_arguments: The template's own variables, such as `enable_thinking`.

        Raises:
            InputError: If the template would leave out the tools, a call or a message.
        """
        chat = Transcript(self, messages, tools, template_arguments)
        text = chat.prompt() if asks_for_answer else chat.whole(chat.messages, False)
        return chat.encode(text)[0]

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text of the ids that `encode` gives."""
        chat = Transcript(self, messages, None, None)
        return chat.prompt().replace(chat.mark, "")

    def mentions(self) -> list[Any]:
        """The template's constants in their order, and then the attributes that it looks up."""
        return _compiled(template_of(self.tokenizer) or "").mentions

    def split(self, text: str) -> list[str]:
        """Texts, with a control token between each two."""
        return self.control.split(text)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """The ids of what `split` gives. Its texts are plain, whatever they spell."""
        [first], others = self.tokenizer.encode(parts[:1]), self._mid_text.encode(parts[2::2])
        for control, token_ids in zip(parts[1::2], others, strict=True):
            first += [self.controls[control], *token_ids]
        return first

    def end_of_turn(self) -> int | None:
        """The control token that the template puts after an answer, if there is one."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        found = self.control.search(self.render(chat, asks_for_answer=False).partition("ANSWER")[2])
        return self.controls[found[0]] if found else None

    @functools.cached_property
    def _mid_text(self) -> JsonTokenizer:
        """The tokenizer, but without any space that it puts only before the start of a text."""
        files = self.tokenizer.files
        changed, count = re.subn(rb'("prepend_scheme":\s*)"first"', rb'\1"never"', files[JSON_FILE])
        return JsonTokenizer(files | {JSON_FILE: changed}) if count else self.tokenizer


class Transcript:
    """One chat under a template, whose stretches can be rendered and encoded.

    Attributes:
        mark: A character that the chat does not use. It stands inside each control token that the
            chat spells, so that the token is none, until the text is encoded.
        messages: The messages, with those marks.
    """

    def __init__(
        self, template: ChatTemplate, messages: Any, tools: Any, template_arguments: Any
    ) -> None:
        given = [
            checked_messages(messages, "A chat"),
            checked_tools(tools),
            checked_arguments(template_arguments),
        ]
        used = set(json.dumps(given, ensure_ascii=False))
        self.mark = next((each for each in map(chr, _PRIVATE_USE) if each not in used), "")
        if not self.mark:
            raise InputError("The messages hold every private-use character, so they are no text.")
        self._template, config = template, template.tokenizer.config
        self.messages, self._tools, arguments = self._marked(given)
        self._source = template_of(template.tokenizer, with_tools=tools is not None) or ""
        tokens = {a: content_of(config[a]) for a in config if a.endswith("_token") and config[a]}
        for name in arguments:
            is_ours = name in (*tokens, "messages", "tools", "add_generation_prompt")
            if is_ours or name not in _compiled(self._source).names:
                raise InputError(
                    f"`template_arguments` has {name!r:.60}, which is no argument of the model's "
                    "chat template."
                )
        self._variables = tokens | {"documents": None} | template.functions | arguments

    def render(self, messages: Sequence[Message], asks_for_answer: bool) -> str:
        return self._render(messages, asks_for_answer, self._tools)

    def whole(self, messages: Sequence[Message], asks_for_answer: bool) -> str:
        """`render`, but it refuses a template that leaves out the tools, a call or a role."""
        if any(each.get("tool_calls") for each in messages):
            # Without a content, a template that knows no calls would fail, and hide the cause.
            filled = [{**each, "content": each["content"] or " "} for each in messages]
            without = [{a: b for a, b in each.items() if a != "tool_calls"} for each in filled]
            self._check_differs(self.render(filled, False), without, False, "the tool calls")
        text = self.render(messages, asks_for_answer)
        if self._tools and self._gives(text, messages, asks_for_answer, None):
            raise InputError(_LEFT_OUT.format("the `tools`"))
        for role in sorted({each["role"] for each in messages} - {"user", "assistant"}):
            last = max(n for n, each in enumerate(messages) if each["role"] == role)
            changed = [*messages]
            changed[last] = {**messages[last], "content": messages[last]["content"] + self.mark}
            self._check_differs(text, changed, asks_for_answer, f"a message of the role {role!r}")
        return text

    def check_reasoning(self, turn: int) -> None:
        """Refuses a template that does not write this answer's reasoning even where it is last."""
        *earlier, answer = self.messages[: turn + 1]
        without = {key: value for key, value in answer.items() if key not in REASONING_KEYS}
        text = self.render([*earlier, answer], False)
        self._check_differs(text, [*earlier, without], False, "an answer's reasoning")

    def prompt(self) -> str:
        """The text up to where the model writes: in a new turn, or at the end of a last answer."""
        *earlier, last = self.messages
        if last["role"] != "assistant":
            return self.whole(self.messages, True)
        if last.get("tool_calls"):
            raise InputError("The last message calls a tool. Add a message with the tool's result.")
        end = 2 * self.mark  # The mark in a control token stands alone.
        text = self.whole([*earlier, last | {"content": f"{last['content']}{end} "}], False)
        before, found, after = text.rpartition(end)
        if not found:
            raise InputError(_LEFT_OUT.format("the last message"))
        return before if after.startswith(" ") else before.rstrip()  # The template trims it.

    def encode(self, text: str) -> tuple[list[int], Encoder]:
        """The ids of a rendered text, and a function that reads a stretch of it in the same way."""
        template = self._template

        def at_once(stretch: str) -> list[int]:
            return template.tokenizer.encode([stretch], controls=True)[0]

        def in_parts(stretch: str) -> list[int]:
            return template.encode_parts(
                [a.replace(self.mark, "") for a in template.split(stretch)]
            )

        # It is read at once, as by Transformers, unless a normaliser makes a look-alike a control.
        if self.mark not in text:
            token_ids, controls = at_once(text), {*template.controls.values()}
            if sum(each in controls for each in token_ids) == len(template.split(text)) // 2:
                return token_ids, at_once
        return in_parts(text), in_parts

    def _render(self, messages: Sequence[Message], asks_for_answer: bool, tools: Any) -> str:
        variables = {
            "messages": list(map(_as_transformers_gives_it, messages)),
            "tools": tools,
            "add_generation_prompt": asks_for_answer,
        }
        template = _compiled(self._source)
        try:
            return template.render(self._variables | variables)
        except InputError:
            raise
        except Exception as error:  # A template may do whatever Python's expressions can.
            raise InputError(_FAILS.format(str(error))) from None

    def _gives(self, text: str, messages: Sequence[Message], asks: bool, tools: Any) -> bool:
        try:
            return self._render(messages, asks, tools) == text
        except InputError:
            return False

    def _check_differs(self, text: str, changed: Sequence[Message], asks: bool, what: str) -> None:
        if self._gives(text, changed, asks, self._tools):
            raise InputError(_LEFT_OUT.format(what))

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._marked(key): self._marked(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._marked, value))
        if not (value and isinstance(value, str)):
            return value
        return self._template.control.sub(lambda found: self.mark.join(found[0]), value)


def template_of(tokenizer: JsonTokenizer, with_tools: bool = False) -> str | None:
    """Its own file wins over the config, which may list several templates by name."""
    if CHAT_TEMPLATE_FILE in tokenizer.files:
        return tokenizer.files[CHAT_TEMPLATE_FILE].decode("utf-8-sig", "replace")
    stated = tokenizer.config.get("chat_template")
    if isinstance(stated, list):
        named = {str(a.get("name")): a.get("template") for a in stated if isinstance(a, dict)}
        stated = (with_tools and named.get("tool_use")) or named.get("default")
    return stated if isinstance(stated, str) and stated else None


def with_a_template(tokenizer: JsonTokenizer) -> JsonTokenizer:
    """The tokenizer itself if it has one, or else with a plain one that needs no new token."""
    if template_of(tokenizer):
        return tokenizer
    if not tokenizer.config.get("eos_token"):
        raise InputError("The model has no chat template, and no end token to make one with.")
    start = "{{ bos_token }}" * (tokenizer.templates[0][0].text is None)
    return JsonTokenizer(tokenizer.files | {CHAT_TEMPLATE_FILE: (start + _PLAIN).encode()})


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> SandboxedTemplate:
    """Compiled on first use, so that a broken template does not bar plain prompts."""
    try:
        return SandboxedTemplate(source)
    except Exception as error:
        raise InputError(_FAILS.format(str(error))) from None


def _as_transformers_gives_it(message: Message) -> dict[str, Any]:
    """Templates look for the reasoning under two names."""
    fields = {key: value for key, value in message.items() if not isinstance(value, NoContent)}
    if (reasoning := reasoning_of(message)) is None:
        return fields
    return {"thinking": reasoning} | fields | {"reasoning_content": reasoning}
