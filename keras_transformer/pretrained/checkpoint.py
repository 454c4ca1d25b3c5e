"""The files of a Transformers checkpoint, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import PathLike

_VALUES_A_READ = 2**20
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """A file is fetched when it is first needed, so a refused config costs no weights."""

    def __init__(self, name_or_folder: PathLike) -> None:
        try:
            import huggingface_hub  # noqa: F401
            import safetensors  # noqa: F401
        except ModuleNotFoundError as error:
            raise InputError(
                f'Importing a model needs {error.name}: pip install ".[pretrained]" in a checkout.'
            ) from None
        self.name = str(name_or_folder)
        self.revision: str | None = None
        if not Path(self.name).is_dir():  # All further files then come from one commit.
            self.revision = self.file("config.json").parent.name
        self.config = self.read_json("config.json")
        self._files: dict[str, tuple[Path, str]] = {}  # By short name: file, and name in it

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.file(name).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{name} of {self.name} is damaged: {error!s:.200}.") from None

    def file(self, name: str) -> Path:
        if path := self._first_of(name):
            return path
        raise InputError(f"{self.name} has no {name}.")

    def origin(self) -> dict[str, Any]:
        """Where the model is from, and the licence that its card states."""
        import yaml
        from huggingface_hub import metadata_load

        try:
            card = metadata_load(self.file("README.md")) or {}
        except (OSError, ValueError, yaml.YAMLError):
            card = {}
        return {
            "name": self.name,
            "revision": self.revision,
            "license": card.get("license", "unknown"),
        }

    def open_weights(self, prefix: str) -> set[str]:
        """The names of all tensors, without the prefix that a model with a head gives them."""
        if not (found := self._first_of(_WEIGHTS, _INDEX)):
            raise InputError(
                f"{self.name} has no weights in safetensors. Pickled ones, such as "
                "pytorch_model.bin, can run code and are never opened: convert them with "
                "Transformers' save_pretrained, and import that folder."
            )
        shards = [_WEIGHTS]
        if found.name == _INDEX:
            shards = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values()))
        for path in map(self.file, shards):
            with self._opened(path) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    short = name.removeprefix(prefix).replace("Norm.gamma", "Norm.weight")
                    self._files[short.replace("Norm.beta", "Norm.bias")] = (path, name)
        return set(self._files)

    def read(self, name: str) -> np.ndarray:
        path, stored_name = self._files[name]
        with self._opened(path) as tensors:
            stored = tensors.get_slice(stored_name)
            kind, array = stored.get_dtype(), np.empty(stored.get_shape(), "float32")
        if kind not in ("F16", "BF16", "F32", "F64") or not array.ndim:
            raise InputError(f"{name} of {self.name} is {kind}. Import an unquantized model.")
        rows = _VALUES_A_READ * len(array) // max(array.size, 1) + 1
        for start in range(0, len(array), rows):
            # Opened anew each time, or the mapped file would double the memory in use.
            with self._opened(path) as tensors:
                stop = min(start + rows, len(array))
                array[start:stop] = tensors.get_slice(stored_name)[start:stop]
        return array

    def _opened(self, path: Path) -> Any:
        import safetensors

        try:
            return safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise InputError(f"{path.name} of {self.name} is damaged: {error}.") from None

    def _first_of(self, *names: str) -> Path | None:
        """The first of these files that the checkpoint has."""
        from huggingface_hub import errors, hf_hub_download

        if (folder := Path(self.name)).is_dir():
            return next((folder / name for name in names if (folder / name).is_file()), None)
        reason = None
        for name in names:
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                continue
            except errors.GatedRepoError:
                reason = "is gated. Accept its terms on its page, then log in with: hf auth login"
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                reason = "is neither a folder nor a public model on the Hugging Face Hub."
            except Exception as error:  # Each release of the library brings its HTTP client's own.
                cause = str(error).strip().partition("\n")[0][:160]
                reason = f"is no folder, and could not be downloaded. Check the network. ({cause})"
        if reason:
            raise InputError(f"{self.name} {reason}")
        return None
