"""LoRA adapters in PEFT's files, and what each makes of its base model's tensors."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import regex

from keras_transformer.errors import InputError
from keras_transformer.pretrained.repository import ADAPTER_CONFIG_FILE, Repository, WeightFile

WEIGHTS_FILE, PICKLED_FILE = "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."  # Of each tensor's name

_FOLLOWED = """
    peft_type base_model_name_or_path revision task_type auto_mapping r lora_alpha use_rslora
    rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform modules_to_save
    init_lora_weights ensure_weight_tying
""".split()
# These matter only in training, or the tensors show what came of them. PEFT itself overrules
# `fan_in_fan_out` by the kind of each layer.
_HARMLESS = """
    peft_version inference_mode lora_dropout bias fan_in_fan_out layers_pattern megatron_core
    qalora_group_size eva_config runtime_config
""".split()
# The other ways to start, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_CLASSES = {  # The end of the name of Transformers' class, by PEFT's task
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LABEL_KEYS = ("id2label", "label2id", "problem_type")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embeds>embedding_)?(?P<side>[AB])(\.weight)?")
_CONV1D = re.compile(r".*\.c_(attn|proj|fc)")  # GPT-2's layers, whose kernels are (inputs, outputs)
_TOKEN_TABLE = re.compile(r"(.*\.)?(embed_tokens|shared|wte|(word|tok)_embeddings)\.weight")
_LAST_LAYER = re.compile(r"(classifier(\.out_proj)?|score)\.weight")


class Update(NamedTuple):
    """LoRA's update of one module, in PEFT's shapes: `scale` times `up` times `down`."""

    down: np.ndarray  # A, which is (rank, inputs), and for a convolution has its window too
    up: np.ndarray  # B, which is (outputs, rank)
    scale: float
    is_transposed: bool  # Whether the module's own tensor is (inputs, outputs)

    def whole(self) -> np.ndarray:
        """In the shape of the module's own tensor."""
        product = np.tensordot(self.up.reshape(len(self.up), -1) * self.scale, self.down, 1)
        return product.T if self.is_transposed else product


class Adapter:
    """An adapter's config and tensors. What we cannot follow is refused by name.

    Each tensor goes by the name of the one in the base model that it changes.

    Attributes:
        config: Its adapter_config.json.
        updates: Those of LoRA.
        replacements: Each stands in for a tensor of the base, and so for all that are tied to it.
        copies: The tensors of `modules_to_save`. They are tied to no other.
        facts: What `save_adapter` has noted beside the tensors.
    """

    def __init__(self, repository: Repository) -> None:
        self.config: dict[str, Any] = repository.read_json(ADAPTER_CONFIG_FILE)
        self.updates: dict[str, Update] = {}
        self.replacements: dict[str, tuple[WeightFile, str]] = {}  # With the name in that file
        self.copies: dict[str, tuple[WeightFile, str]] = {}
        with repository.refusing():
            self._check_config()
        if not (files := repository.weight_files(WEIGHTS_FILE, PICKLED_FILE)):
            raise repository.lack_of_weights("its adapter", PICKLED_FILE)
        self.facts = files[0].metadata
        with repository.refusing():
            self._sort({name: file for file in files for name in file.names})

    def model_config(self, base: Mapping[str, Any]) -> dict[str, Any]:
        """The base's config.json, with the head and the vocabulary that the adapter gives it."""
        config = dict(base)
        stated = (self.config.get("auto_mapping") or {}).get("base_model_class")
        if kind := _CLASSES.get(self.config.get("task_type") or "", stated):
            is_the_same = kind in str(base.get("architectures"))
            config |= {} if is_the_same else {"architectures": [kind]}
        for name, (file, stored) in (self.replacements | self.copies).items():
            if _TOKEN_TABLE.fullmatch(name):
                config["vocab_size"] = file.shape(stored)[0]
            elif _LAST_LAYER.fullmatch(name):
                count = file.shape(stored)[0]
                if count != len(base.get("id2label") or ()):  # PEFT stores no names of labels.
                    config |= {"num_labels": count, "id2label": None, "label2id": None}
        if stated_labels := self.label_config():
            config |= stated_labels | {"num_labels": len(stated_labels["id2label"])}
        return config

    def label_config(self) -> dict[str, Any]:
        """The entries of a config for its head's labels. Only an adapter of ours has them."""
        stated = json.loads(self.facts.get("label_config", "{}"))
        return {key: stated[key] for key in _LABEL_KEYS if key in stated}

    def rename(self, rename: Callable[[str], str]) -> None:
        self.updates = {rename(name): each for name, each in self.updates.items()}
        self.replacements = {rename(name): each for name, each in self.replacements.items()}
        self.copies = {rename(name): each for name, each in self.copies.items()}

    def changes(self, name: str) -> bool:
        return name in self.updates or name in self.replacements or name in self.copies

    def forget(self, updates: Collection[str] = (), whole: Collection[str] = ()) -> None:
        """Drops the tensors that have found their place."""
        for name in updates:
            self.updates.pop(name, None)
        for name in whole:
            self.replacements.pop(name, None)
            self.copies.pop(name, None)

    def _check_config(self) -> None:
        config, known = self.config, {*_FOLLOWED, *_HARMLESS}
        others = [key for key, value in config.items() if value and key not in known]
        others += ["init_lora_weights"] * (
            config.get("init_lora_weights", True) not in _PLAIN_STARTS
        )
        if config.get("peft_type") != "LORA":
            raise InputError(
                f"its adapter's peft_type is {config.get('peft_type')!r:.80}, and we know LORA"
            )
        if others:
            raise InputError(
                f"we cannot follow its adapter's {others[0]} = {config[others[0]]!r:.80}. "
                "Merge it with PEFT's merge_and_unload, and import the result"
            )

    def _sort(self, files: Mapping[str, WeightFile]) -> None:
        factors: dict[str, dict[str, np.ndarray]] = {}
        tables = set()
        for stored, file in files.items():
            name = stored.removeprefix(PREFIX)
            if found := _FACTOR.fullmatch(name):
                factors.setdefault(found["module"], {})[found["side"]] = file.read(
                    stored, "float32"
                )
                tables |= {found["module"]} if found["embeds"] else set()
            elif ".original_module." in name or ".base_layer." in name:
                name = re.sub(r"\.(original_module|base_layer)\.", ".", name)
                self.replacements[name] = (file, stored)
            elif ".modules_to_save." in name or self._is_saved_whole(name):
                self.copies[name.replace(".modules_to_save.", ".")] = (file, stored)
            else:
                self.replacements[name] = (file, stored)
        for module, pair in factors.items():
            is_transposed = module in tables or bool(_CONV1D.fullmatch(module))
            self.updates[f"{module}.weight"] = self._update(module, pair, is_transposed)
        if not files:
            raise InputError("its adapter holds no tensors")

    def _is_saved_whole(self, name: str) -> bool:
        """PEFT saves each module whose name ends in one of `modules_to_save`."""
        return any(f"{end}." in name for end in self.config.get("modules_to_save") or ())

    def _update(self, module: str, pair: Mapping[str, np.ndarray], is_transposed: bool) -> Update:
        rank = self._setting(module, "rank_pattern", self.config.get("r", 8))
        alpha = self._setting(module, "alpha_pattern", self.config.get("lora_alpha", 8))
        if len(pair) < 2 or not len(pair["A"]) == pair["B"].shape[1] == rank:
            raise InputError(f"its adapter has no lora_A and lora_B of r = {rank} for {module}")
        if key := self._key_against(module):
            raise InputError(f"its adapter has weights for {module}, which its {key} leaves out")
        scale = alpha / (rank**0.5 if self.config.get("use_rslora") else rank)
        return Update(pair["A"], pair["B"], scale, is_transposed)

    def _setting(self, module: str, patterns: str, usual: float) -> float:
        """The value of the first pattern that matches the end of the module's name."""
        stated = (self.config.get(patterns) or {}).items()
        return next((value for end, value in stated if _matches(rf"(.*\.)?({end})", module)), usual)

    def _key_against(self, module: str) -> str | None:
        """The key by which PEFT would leave this module as it is, whatever the file holds."""
        targets, layers = self.config.get("target_modules"), self.config.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        number = re.search(r"\.(\d+)\.", module)
        if self.config.get("ensure_weight_tying") and module in ("lm_head", "proj_out"):
            return None  # It shares the update of the embeddings.
        if targets and targets != "all-linear" and not _is_among(targets, module):
            return "target_modules"
        if _is_among(self.config.get("exclude_modules") or [], module):
            return "exclude_modules"
        if layers and number and int(number[1]) not in layers and module not in (targets or ()):
            return "layers_to_transform"
        return None


def merged(name: str, weight: np.ndarray, update: Update) -> np.ndarray:
    """A float32 tensor of the base model, to which this adds the update in place."""
    if (change := update.whole()).shape != weight.shape:
        raise InputError(
            f"its adapter was made for another model: it has the shape {change.shape} for {name}, "
            f"which is {weight.shape}"
        )
    weight += change
    return weight


def _is_among(modules: str | list[str], module: str) -> bool:
    """They are a pattern of whole names, or a list of names' ends."""
    if isinstance(modules, str):
        return _matches(modules, module)
    return any(f".{module}".endswith(f".{end}") for end in modules)


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(regex.fullmatch(pattern, module, timeout=1))
    except (regex.error, TimeoutError):
        raise InputError(f"its adapter's pattern {pattern!r:.80} cannot be matched") from None
