"""A Transformers checkpoint as one whole: its files and tensors, with any adapter merged in."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.files import PathLike
from keras_transformer.pretrained.adapters import Adapter, Update, merged
from keras_transformer.pretrained.repository import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    Repository,
    WeightFile,
    licence_in,
    printable,
)
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer
from keras_transformer.tokenizers.published import published_tokenizer

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_TOKENIZERS = ("tokenizer_config.json", "tokenizer.json")
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|chat_template|\.(model|spm)$")


class Checkpoint(Repository):
    """A file is fetched when it is first needed, so a refused config costs no weights.

    An adapter that has no whole model beside it takes what it lacks from the base that it names.

    Attributes:
        config: Its config.json, as any adapter leaves it. With that, a model's weights can go back.
        checksum: That of the weights of the bare model, once it is loaded.
    """

    checksum: str | None = None

    def __init__(self, name_or_folder: PathLike, revision: str | None = None) -> None:
        self._base: Repository | None = None
        super().__init__(name_or_folder, revision)
        self._adapter = Adapter(self) if self.find(ADAPTER_CONFIG_FILE) else None
        if self._adapter and not (self.find(CONFIG_FILE) and self.weight_files(*_WEIGHTS)):
            self._base = self._base_of(self._adapter)
        self.config = self.read_json(CONFIG_FILE)
        if self._adapter:
            with self.refusing():
                self.config = self._adapter.model_config(self.config)
        # Each is by short name. A tensor is its file and its name in that.
        self._tensors: dict[str, tuple[WeightFile, str]] = {}
        self._copies: dict[str, tuple[WeightFile, str]] = {}
        self._updates: dict[str, Update] = {}
        self._prefix = ""
        self._renames: Sequence[tuple[str, str]] = ()

    @functools.cached_property
    def tokenizer(self) -> JsonTokenizer:
        return published_tokenizer(self.find, self.config)

    def find(self, *names: str) -> Path | None:
        """The first of these files that it has. A tokenizer's all come from one place."""
        if (found := super().find(*names)) or not self._base:
            return found
        if _TOKENIZER_FILE.search(names[0]) and super().find(*_TOKENIZERS):
            return None
        return self._base.find(*names)

    def origin(self) -> dict[str, Any]:
        """Where the model is from, and the licences that its card and its base's state."""
        stated = dict.fromkeys(_licence_of(each) for each in (self, self._base) if each)
        licence = ", ".join(each for each in stated if each != "unknown") or "unknown"
        checksum = None if self._adapter else self.checksum  # No adapter can be another's base.
        origin = {"name": self.name, "revision": self.revision, "license": licence}
        return origin | ({"checksum": checksum} if self.checksum else {})

    def open_weights(self, prefix: str, renames: Sequence[tuple[str, str]] = ()) -> set[str]:
        """The `short_name` of each tensor. `Family` explains the arguments."""
        self._prefix, self._renames, self._tensors = prefix, renames, {}
        self._open("")
        if adapter := self._adapter:
            self._tensors |= {self.short_name(n): each for n, each in adapter.replacements.items()}
            self._copies = {self.short_name(n): each for n, each in adapter.copies.items()}
            self._updates = {self.short_name(n): each for n, each in adapter.updates.items()}
        return {*self._tensors, *self._copies, *self._updates}

    def open_module(self, folder: str) -> None:
        """Adds the tensors of one of sentence-transformers' modules, as "folder/name"."""
        self._open(f"{folder}/")

    def short_name(self, name: str) -> str:
        return short_name(name, self._prefix, self._renames)

    def has(self, name: str) -> bool:
        name = self.short_name(name)
        return name in self._tensors or name in self._copies or name in self._updates

    def tie(self, names: list[str]) -> None:
        """Reads a shared tensor under the first of these names, though it is stored under another.

        An adapter may change it under some names and not others, so then it is read under all.
        """
        names = list(map(self.short_name, names))
        is_adapted = any(name in self._updates or name in self._copies for name in names)
        if stored := [self._tensors[name] for name in names if name in self._tensors]:
            for name in names if is_adapted else names[:1]:
                self._tensors.setdefault(name, stored[0])

    def read(self, name: str, dtype: str = "float32") -> np.ndarray:
        """A tensor, converted to the dtype piece by piece."""
        name = self.short_name(name)
        if name not in self._copies and name not in self._tensors:
            raise self.refusal(f"its adapter changes {name}, which its base does not have")
        file, stored_name = self._copies.get(name) or self._tensors[name]
        with self.refusing():
            if not (update := self._updates.get(name)):
                return file.read(stored_name, dtype)
            return merged(name, file.read(stored_name, "float32"), update).astype(dtype, copy=False)

    def _open(self, folder: str) -> None:
        if not (files := self.weight_files(*(folder + name for name in _WEIGHTS))):
            raise self.lack_of_weights(f"its module {folder[:-1]}" if folder else "it", _WEIGHTS[1])
        self._tensors |= {self.short_name(folder + n): (f, n) for f in files for n in f.names}

    def _base_of(self, adapter: Adapter) -> Repository:
        name, revision = (
            adapter.config.get(key) for key in ("base_model_name_or_path", "revision")
        )
        advice = "Correct base_model_name_or_path, or put the base's files beside the adapter's."
        if not (name and isinstance(name, str) and name.isprintable()):
            raise InputError(f"Cannot import {self.name}: its adapter names no base. {advice}")
        try:
            base = Repository(name, None if Path(name).is_dir() else revision)
            base.file(CONFIG_FILE)
        except (InputError, OSError) as error:
            raise InputError(
                f"Cannot import the base of the adapter {self.name}. "
                f"{printable(str(error), 400)} {advice}"
            ) from None
        if base.find(ADAPTER_CONFIG_FILE):
            raise self.refusal(f"its base, {name}, has an adapter of its own. Merge that one first")
        return base


def short_name(name: str, prefix: str, renames: Sequence[tuple[str, str]]) -> str:
    """The same for a model with and without a head, and for BERT's old names of norms."""
    name = name.removeprefix(prefix)
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _licence_of(repository: Repository) -> str:
    try:
        return licence_in(repository.file("README.md").read_text("utf-8-sig", "replace"))
    except (OSError, InputError):
        return "unknown"
