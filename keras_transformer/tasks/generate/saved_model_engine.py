"""Generating with a SavedModel, through the signatures of serving.py."""

import collections
import functools
import json
import random
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.options.generation import SEEDS, GenerationOptions
from keras_transformer.tasks.engine import SavedModelEngine
from keras_transformer.tasks.generate.prompts import Prompt, PromptTooLongError

_TOO_LONG = "The prompt "  # The graph's error for such a row starts so.
_CHAT = "generate_chat"
_ALWAYS_FREE = ("temperature", "top_p", "seed", "draft")  # A draft changes no text.


class SavedModelGenerator(SavedModelEngine):
    """The signature `generate` continues a text, and `generate_chat` answers a conversation.

    A SavedModel that lacks the latter answers one message greedily, through `serving_default`.

    Attributes:
        fixed: The generator's arguments as they were stored. The generator sets it.
    """

    output = "completion"
    fixed: dict[str, Any]

    def check_unchanged(
        self, arguments: dict[str, Any], given: Collection[str], for_chat: bool
    ) -> None:
        """Refuses what the graph would not follow. `given` names the options of the call."""
        has_fixed_limit = for_chat and not self.has_signature(_CHAT)
        free = _ALWAYS_FREE if has_fixed_limit else (*_ALWAYS_FREE, "max_new_tokens")
        for name, value in arguments.items():
            is_unknown = name in given and not self.knows_settings
            if name not in free and (is_unknown or value != self.fixed[name]):
                whose = " for a chat" * (name == "max_new_tokens")
                raise self.refusal(f"change{whose} the `{name}` that it was exported with")

    def generate(
        self, prompts: list[Prompt], keywords: dict[str, Any], options: GenerationOptions
    ) -> list[str]:
        """`keywords` are those for a chat template, and the graph takes none."""
        if keywords:
            raise self.refusal(f"take `{next(iter(keywords))}`")
        texts = {n: each for n, each in enumerate(prompts, 1) if isinstance(each, str)}
        chats = {n: each for n, each in enumerate(prompts, 1) if n not in texts}
        completions, errors = dict[int, str](), dict[int, str]()

        def keep(numbers: Collection[int], outputs: dict[str, np.ndarray]) -> None:
            completions.update(zip(numbers, outputs["completion"], strict=True))
            errors.update({n: a for n, a in zip(numbers, outputs["error"], strict=True) if a})

        if chats and self.has_signature(_CHAT):
            spelled = [json.dumps(chat, ensure_ascii=False) for chat in chats.values()]
            keep(chats, self.serve(_CHAT, messages=spelled, **_row_options(spelled, options)))
        elif chats:
            keep(chats, self.serve(text=[self._only_message(a, options) for a in chats.values()]))
        if texts:
            keep(texts, self._continued(list(texts.values()), options))
        for number, error in sorted(errors.items()):
            if not error.startswith(_TOO_LONG):
                raise InputError(f"Prompt {number}: {error}")
        if errors:
            raise PromptTooLongError({n: a.removeprefix(_TOO_LONG) for n, a in errors.items()})
        return [completions[number] for number in sorted(completions)]

    @functools.cached_property
    def has_template(self) -> bool:
        """If so, the signatures count different tokens in a text that is too long for both."""
        if self.has_signature(_CHAT):
            return True
        texts = [" a" * 4**power for power in range(1, 9)]
        # With a limit of 0 the model reads no row, but each is still measured.
        columns = _row_options(texts, GenerationOptions()) | {"max_new_tokens": [0] * len(texts)}
        errors = self.serve("generate", prompt=texts, **columns)["error"]
        text, error = next(each for each in zip(texts, errors, strict=True) if _TOO_LONG in each[1])
        return self.serve(text=[text])["error"][0] != error

    def _continued(self, texts: list[str], options: GenerationOptions) -> dict[str, np.ndarray]:
        return self.serve("generate", prompt=texts, **_row_options(texts, options))

    def _only_message(self, chat: Any, options: GenerationOptions) -> str:
        if not self.has_template:
            raise self.refusal("answer a chat, since its model has no chat template")
        if list(chat) != [{"role": "user", "content": chat[0]["content"]}]:
            raise self.refusal("answer a chat that is more than one message from the user")
        if options.temperature:
            raise self.refusal("answer a chat by sampling, but only with `temperature=0`")
        return chat[0]["content"]


def _row_options(texts: list[str], options: GenerationOptions) -> dict[str, list[Any]]:
    """A signature's inputs beside these texts. A text that comes again gets the next seed."""
    seeds, repeats = [], collections.Counter[str]()
    for text in texts:
        seed = random.randrange(SEEDS) if options.seed is None else int(options.seed)
        seeds.append((seed + repeats[text]) % SEEDS)
        repeats[text] += 1
    shared = ("max_new_tokens", "temperature", "top_p")
    return {name: [getattr(options, name)] * len(texts) for name in shared} | {"seed": seeds}
