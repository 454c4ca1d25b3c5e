"""A checkpoint's files, in a folder or on the Hub: its tensors and its card. No code is run."""

import contextlib
import functools
import importlib.metadata
import json
import re
import reprlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.files import PathLike
from keras_transformer.waiting import waiting

CONFIG_FILE, ADAPTER_CONFIG_FILE = "config.json", "adapter_config.json"
WeightFile: TypeAlias = "Safetensors | Pickled"
_VALUES_A_READ = 2**20
_MOST_CHARACTERS = 200
# Such as cc-by-nc-4.0, which is NLLB's, and licences for research alone
_NON_COMMERCIAL = re.compile(r"(?i)(?<![a-z])(nc|non-?commercial|research)(?![a-z])|apple-amlr")


class Repository:
    """A model's or an adapter's files. One on the Hub is fetched when it is first needed."""

    def __init__(self, name_or_folder: PathLike, revision: str | None = None) -> None:
        try:
            import huggingface_hub  # noqa: F401
            import safetensors  # noqa: F401
        except ModuleNotFoundError as error:
            raise InputError(
                f'Importing a model needs {error.name}: pip install ".[pretrained]" in a checkout.'
            ) from None
        self.name, self.revision = str(name_or_folder), revision
        self._commit: Path | None = None  # Its folder in the Hub's cache
        if not Path(self.name).is_dir():
            if not (first := self.find(CONFIG_FILE, ADAPTER_CONFIG_FILE)):
                raise self.refusal(f"it has no {CONFIG_FILE}")
            # All further files then come from one commit.
            self._commit, self.revision = first.parent, first.parent.name
        elif revision is not None:
            raise InputError(f"{self.name} is a folder, so it has no `revision` to choose.")

    def refusal(self, reason: str) -> InputError:
        """The reason may quote the files, which anyone may have written."""
        return InputError(f"Cannot import {self.name}: {printable(reason, 400)}.")

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """For code that reads a config, whose values may be of any type."""
        try:
            yield
        except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise self.refusal(str(error).removesuffix(".")) from None

    def read_json(self, name: str, kind: type = dict) -> Any:
        content = self.file(name).read_bytes()
        try:
            return kind(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            raise self.refusal(f"its {name} is damaged: {error}") from None

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.refusal(f"it has no {name}")

    def find(self, *names: str) -> Path | None:
        """The first of these files that it has."""
        if not all(map(_lies_inside, names)):
            raise self.refusal(f"it names a file outside itself: {names[0]}")
        if (folder := Path(self.name)).is_dir():
            return next((folder / name for name in names if (folder / name).is_file()), None)
        return self._download(names)

    def weight_files(self, safetensors: str, pickled: str) -> list[WeightFile]:
        """The file of one of these names, or all its shards. It is empty if there is none."""
        formats: dict[str, type[WeightFile]] = {safetensors: Safetensors}
        if can_read_pickles():
            formats[pickled] = Pickled
        for name, kind in formats.items():
            index = f"{name}.index.json"
            if found := self.find(name, index):
                is_sharded = found.name.endswith(".json")
                paths = list(map(self.file, self._shards(index))) if is_sharded else [found]
                with self.refusing():
                    return list(map(kind, paths))
        return []

    def lack_of_weights(self, owner: str, pickled: str) -> InputError:
        if can_read_pickles():
            return self.refusal(f"{owner} has no weights in safetensors, and no {pickled}")
        return self.refusal(
            f"{owner} has no weights in safetensors. A {pickled} can be read safely only "
            "by PyTorch 2.6 or later. Install its cpu wheel, with the --index-url from its guide "
            "(the GPU build would replace TensorFlow's CUDA libraries), and import it again"
        )

    def _shards(self, index: str) -> list[str]:
        files = self.read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(map(_lies_inside, files.values())):
            raise self.refusal(f"its {index} is damaged: it must name files of the checkpoint")
        return sorted(set(files.values()))

    def _download(self, names: tuple[str, ...]) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        reason = None
        for name in names:
            try:
                with waiting(f"Downloading {printable(name, 80)}"):
                    return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                continue
            except errors.RevisionNotFoundError:
                reason = f"has no `revision={printable(str(self.revision), 80)}`."
            except errors.GatedRepoError:
                reason = "is gated. Accept its terms on its page, then log in with: hf auth login"
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                reason = "is neither a folder nor a public model on the Hugging Face Hub."
            except Exception as error:  # Each release of the library brings its HTTP client's own.
                if self._is_known_to_lack(name, error):
                    continue
                cause = printable(str(error).strip().partition("\n")[0], 160)
                reason = f"is no folder, and could not be downloaded. Check the network. ({cause})"
                if hub.constants.HF_HUB_OFFLINE:
                    raise InputError(
                        f"HF_HUB_OFFLINE is set, and the cache has no {printable(name, 80)} of "
                        f"{self.name}. With a network, run: hf download {self.name}"
                    ) from None
        if reason:
            raise InputError(f"{self.name} {reason}")
        return None

    def _is_known_to_lack(self, name: str, error: Exception) -> bool:
        """Whether a file that did not come is none of this model's, and not just out of reach."""
        import huggingface_hub as hub

        if self._commit is None:  # An adapter's config may be cached in place of a model's.
            other = ADAPTER_CONFIG_FILE
            return isinstance(
                hub.try_to_load_from_cache(self.name, other, None, self.revision), str
            )
        response = getattr(error.__cause__ or error, "response", None)
        if getattr(response, "status_code", None) == 404:
            _remember_files(self.name, self._commit.name)
            return True
        with contextlib.suppress(Exception):  # `hf download` stores a list, unless it is too old.
            listed = hub.get_cached_repo_tree(self.name, revision=self.revision)
            return name not in {file.path for file in listed}
        if hub.try_to_load_from_cache(self.name, name, revision=self.revision) is not None:
            return True  # The cache remembers that the Hub had no such file.
        # A cache that was filled file by file remembers some, and may lack any other that exists.
        is_partial = (self._commit.parents[1] / ".no_exist" / self._commit.name).is_dir()
        return hub.constants.HF_HUB_OFFLINE and (not is_partial or name == ADAPTER_CONFIG_FILE)


class Safetensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as tensors:
            self.names: list[str] = list(tensors.keys())
            self.metadata: dict[str, str] = tensors.metadata() or {}

    def shape(self, name: str) -> tuple[int, ...]:
        with self._opened() as tensors:
            return tuple(tensors.get_slice(name).get_shape())

    def read(self, name: str, dtype: str) -> np.ndarray:
        with self._opened() as tensors:
            stored = tensors.get_slice(name)
            kind, array = stored.get_dtype(), np.empty(stored.get_shape(), dtype)
        if kind not in ("F16", "BF16", "F32", "F64") or not array.ndim:
            raise _quantized(name, kind)
        for rows in _row_ranges(array):
            # Opened anew each time, or the mapped file would double the memory in use.
            with self._opened() as tensors:
                array[rows] = tensors.get_slice(name)[rows]
        return array

    def _opened(self) -> Any:
        import safetensors

        try:
            return safetensors.safe_open(self._path, "numpy")
        except safetensors.SafetensorError as error:
            raise InputError(f"its {self._path.name} is damaged: {error}") from None


class Pickled:
    """A file of `torch.save`. With `weights_only`, PyTorch builds tensors and nothing else."""

    def __init__(self, path: Path) -> None:
        import torch

        try:  # Only the newer of its two formats, a zip file, can be mapped.
            self._tensors = torch.load(
                path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
            is_plain = all(
                isinstance(name, str) and torch.is_tensor(tensor)
                for name, tensor in self._tensors.items()
            )
        except Exception:  # Of many kinds, and with the advice to let the file run its code
            is_plain = False
        if not is_plain:
            raise InputError(f"its {path.name} is damaged, or holds more than named tensors")
        self.names: list[str] = list(self._tensors)
        self.metadata: dict[str, str] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def read(self, name: str, dtype: str) -> np.ndarray:
        tensor = self._tensors[name].detach()
        if not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.ndim:
            raise _quantized(name, tensor.dtype)
        array = np.empty(tuple(tensor.shape), dtype)
        for rows in _row_ranges(array):
            array[rows] = tensor[rows].float().numpy()
        return array


def write_file(path: Path, content: Any, metadata: Mapping[str, str] | None = None) -> None:
    """Writes bytes, JSON, or the arrays of a .safetensors file with this metadata."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix != ".safetensors":
        is_json = not isinstance(content, bytes)
        path.write_bytes(json.dumps(content, indent=2).encode() + b"\n" if is_json else content)
        return
    try:
        import safetensors.numpy
    except ModuleNotFoundError:
        raise InputError(
            'This export needs safetensors: pip install ".[pretrained]" in a checkout.'
        ) from None
    try:
        safetensors.numpy.save_file(content, path, metadata={"format": "pt", **(metadata or {})})
    except safetensors.SafetensorError as error:  # Such as a full disk
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes it private to its owner.


def can_read_pickles() -> bool:
    """Before PyTorch 2.6, a file could get round `weights_only` (CVE-2025-32434)."""
    try:
        major, minor, *_ = importlib.metadata.version("torch").split(".")
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) >= (2, 6)


def _row_ranges(array: np.ndarray) -> list[slice]:
    rows = _VALUES_A_READ * len(array) // max(array.size, 1) + 1
    return [slice(start, min(start + rows, len(array))) for start in range(0, len(array), rows)]


def _quantized(name: str, kind: object) -> InputError:
    return InputError(f"its {name} is {kind}. Import an unquantized model")


@functools.cache
def _remember_files(name: str, commit: str) -> None:
    """The cache does not remember a mirror's plain 404, so it gets the list of all files."""
    import huggingface_hub as hub

    # It may fail, since only a later import without a network needs it.
    with contextlib.suppress(Exception), hub.utils.disable_progress_bars():
        hub.snapshot_download(name, revision=commit, allow_patterns=[CONFIG_FILE])


def _lies_inside(name: object) -> bool:
    if not isinstance(name, str) or len(name) > 200:
        return False
    return not Path(name).anchor and ".." not in Path(name).parts


def printable(text: str, limit: int) -> str:
    """One line, cut at `limit` characters, with whatever a terminal might obey spelled out."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:limit])
    return shown + "..." * (len(text) > limit)


def licence_in(card: str) -> str:
    """The licence that the YAML at the head of a model card states, or "unknown"."""
    import yaml

    lines = [line.rstrip() for line in card.lstrip().split("\n")]
    if lines[0] != "---" or "---" not in lines[1:]:
        return "unknown"
    try:
        # This loader leaves each scalar as the text that was written, dates and numbers too.
        facts = yaml.load("\n".join(lines[1 : lines.index("---", 1)]), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return "unknown"
    stated = facts.get("license") if isinstance(facts, dict) else None
    if not stated or stated in ("null", "~"):
        return "unknown"
    # YAML's aliases can nest a short text into a huge value, of which `reprlib` shows a little.
    entries = stated[:10] if isinstance(stated, list) else [stated]
    texts = (each if isinstance(each, str) else reprlib.repr(each) for each in entries)
    return printable(", ".join(texts).strip(), _MOST_CHARACTERS)


def licence_notice(licence: str) -> str | None:
    """What a user should know before building on a model, if anything."""
    if _NON_COMMERCIAL.search(licence):
        return f"Its licence, {licence}, is non-commercial, which also binds models tuned from it."
    if licence == "unknown":
        return "Its licence is missing from its model card. Find out whether you may use it."
    if licence == "other":
        return "Its licence is one of its own, which may forbid commercial use. Read it first."
    return None
