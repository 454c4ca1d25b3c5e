"""A model's LoRA as PEFT's files, and such files as a model's LoRA. Nothing is merged here."""

import collections
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer.errors import InputError, check_type, writing_to
from keras_transformer.files import PathLike, has_content, local_path, replacing_folder
from keras_transformer.layers.lora import Factors
from keras_transformer.models.adaptation import Adaptation, Base
from keras_transformer.models.base import (
    BaseModel,
    adaptation_of,
    base_of,
    has_merged_adapter,
    set_adapter,
)
from keras_transformer.models.classifiers import LabelModel
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.headed_model import HeadedModel
from keras_transformer.models.image_encoder import ImageEncoder
from keras_transformer.models.language_model import LanguageModel
from keras_transformer.models.lora import projections_of
from keras_transformer.models.masked_language_model import MaskedLanguageModel
from keras_transformer.pretrained.adapters import PREFIX, WEIGHTS_FILE, Adapter, Update, merged
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.checkpoint import short_name
from keras_transformer.pretrained.conversion import (
    collect,
    head_layers,
    layers_of,
    plain_shape,
    weights_in,
)
from keras_transformer.pretrained.family import OUTPUT_TABLE, Config
from keras_transformer.pretrained.head_export import head_of
from keras_transformer.pretrained.heads import label_config
from keras_transformer.pretrained.repository import ADAPTER_CONFIG_FILE, Repository, write_file
from keras_transformer.pretrained.table import Stored, Table, Transpose, inside, linear, look_up


def save_adapter(model: keras.Model, folder: PathLike) -> Path:
    """Writes a model's LoRA and any head as PEFT's files into a new or empty folder.

    A task has this as a method, which also names the checkpoint that it was imported from. The
    adapter of a model that was not imported has our names, so that PEFT has no model for it.
    """
    return write_adapter(model, folder, origin=None, config=None, files={})


def load_adapter(model: keras.Model, folder: PathLike) -> None:
    """Gives a model the LoRA and any head of PEFT's files, in place of an adapter that it has.

    The updates stay apart from the frozen weights, and can be trained on.

    Args:
        model: The adapter's base, with a head of the adapter's size if that has one.
        folder: It may also be a name on the Hugging Face Hub.
    """
    read_adapter(model, folder, config=None)


class Names:
    """What Transformers calls the parts of a model. One that was not imported keeps our names."""

    def __init__(self, model: keras.Model, config: Mapping[str, Any] | None) -> None:
        check_type(BaseModel, model=model)
        self.config = Config(config or model.checkpoint_config or {})
        self.family = family = family_of(self.config) if self.config else None
        self.class_name = family and family.class_name
        self._dropped = ""  # The start that the names lack in a model without a head
        if not family:
            self.table = _own_table(model)
            return
        start = "encoder." * isinstance(model, HeadedModel)
        self.table = inside(start, "", family.table(self.config))
        if head := head_of(model, self.config):
            self.table, self.class_name = self.table | head.weights, head.class_name
        elif isinstance(model, EncoderModel | HeadedModel):
            self._dropped = family.prefix

    def written(self, name: str) -> str:
        for pattern, replacement in self.family.adapter_renames if self.family else ():
            name = re.sub(pattern, replacement, name)
        return name.removeprefix(self._dropped)

    def short(self, name: str) -> str:
        return short_name(name, self.family.prefix, self.family.renames) if self.family else name

    def projection(self, path: str) -> Stored | None:
        stored = look_up(self.table, f"{path}.kernel")
        return stored if stored and stored.name else None


def write_adapter(
    model: keras.Model,
    folder: PathLike,
    origin: Mapping[str, Any] | None,
    config: Mapping[str, Any] | None,
    files: Mapping[str, bytes],
) -> Path:
    """`save_adapter`, with what a task knows of the model's checkpoint, and with further files."""
    names, folder = Names(model, config), local_path(folder)
    adaptation = adaptation_of(model)
    if has_content(folder):
        raise InputError(f"{folder} is not empty. Choose a new folder for the adapter.")
    updates = _their_updates(adaptation, names)
    whole = {names.written(n): a for n, a in _whole_tensors(model, adaptation, names).items()}
    tensors = dict(whole)
    for module, update in updates.items():
        tensors |= {f"{module}.lora_A.weight": update.down, f"{module}.lora_B.weight": update.up}
    settings = _base_settings(adaptation, origin or {}) | _task_settings(model, names)
    settings |= _lora_settings(updates, _all_modules(model, names))
    # PEFT itself saves all of a "classifier", and cannot save a part of it again.
    modules = (re.sub(r"(?<=^classifier)\..*|\.[^.]*$", "", name) for name in whole)
    settings["modules_to_save"] = sorted(set(modules)) or None
    facts = {"base_checksum": adaptation.base} if adaptation.base else {}
    if isinstance(model, LabelModel):  # PEFT has no place for the names of labels.
        facts["label_config"] = json.dumps(label_config(model, names.config))
    tensors = {PREFIX + n: np.ascontiguousarray(a, "float32") for n, a in tensors.items()}
    with writing_to(folder), replacing_folder(folder) as draft:
        write_file(draft / WEIGHTS_FILE, tensors, facts)
        for name, content in {ADAPTER_CONFIG_FILE: settings, **files}.items():
            write_file(draft / name, content)
    return folder


def read_adapter(model: keras.Model, folder: PathLike, config: Mapping[str, Any] | None) -> None:
    """`load_adapter`, with a task's config of its checkpoint. A refusal changes nothing."""
    names, repository = Names(model, config), Repository(folder)
    adapter, base = Adapter(repository), base_of(model)
    adapter.rename(names.short)
    if has_merged_adapter(model) and adapter.facts.get("base_checksum", "") != base.checksum:
        raise InputError(
            f"This model has an adapter merged in, which cannot be taken out, so {folder} would "
            "come on top of it. Load the adapter into the model that the training began with."
        )
    with repository.refusing():
        _check_labels(model, adapter)
        updates = _our_updates(model, adapter, names)
        values = _our_values(model, adapter, names, base)
        # A masked model uses the head of pre-training, which all others leave out.
        is_masked = isinstance(model, MaskedLanguageModel)
        unused = names.family.unused if names.family and not is_masked else ""
        rest = {*adapter.updates, *adapter.copies, *adapter.replacements}
        if left := sorted(name for name in rest if not re.fullmatch(unused, name)):
            raise InputError(
                f"its adapter was made for another model or task: this one has no place for "
                f"{len(left)} of its weights, such as {left[0]}"
            )
    if base.checksum and adapter.facts.get("base_checksum", base.checksum) != base.checksum:
        warnings.warn(
            f"The adapter {folder} was trained on other weights than this model's.", stacklevel=3
        )
    set_adapter(model, updates, values)


def _own_table(model: keras.Model) -> Table:
    projections = projections_of(model)
    generic = {re.sub(r"\.\d+\b", ".{}", path): path for path in layers_of(model)}
    table: Table = {}
    for name, path in generic.items():
        table[name] = linear(name) if path in projections else name
    return table


def _their_updates(adaptation: Adaptation, names: Names) -> dict[str, Update]:
    """By module. The parts of a fused one that share no A go side by side, at a higher rank."""
    parts: dict[str, list[Update]] = {}
    for path, (down, up, scale) in adaptation.updates.items():
        if not (stored := names.projection(path)):
            raise InputError(f"Transformers' model has no place for LoRA on our {path}.")
        rules = [rule for rule in stored.rules if not isinstance(rule, Transpose)]
        for rule in reversed(rules):  # Each acts on the outputs alone.
            up = rule.to_theirs(up)
        update = Update(down.T, up.T, scale, is_transposed=len(rules) == len(stored.rules))
        parts.setdefault(_module(stored, names), []).append(update)
    updates = {}
    for module, (first, *others) in parts.items():
        downs, ups = [first.down], [first.up]
        for other in others:
            up = other.up * (other.scale / first.scale)
            if np.array_equal(other.down, downs[-1]):
                ups[-1] = ups[-1] + up
            else:
                downs, ups = [*downs, other.down], [*ups, up]
        updates[module] = first._replace(down=np.vstack(downs), up=np.hstack(ups))
    return updates


def _whole_tensors(
    model: keras.Model, adaptation: Adaptation, names: Names
) -> dict[str, np.ndarray]:
    """Those of a head, and of any norms that were trained."""
    head = head_layers(model) if isinstance(model, LabelModel) else {}
    for path in adaptation.changed_whole:
        if not (path in head or path.endswith("norm")):
            raise InputError(
                f"An adapter has no place for {path}, which was changed beside LoRA's updates. "
                "Save or export the whole model."
            )
    chosen = {*head, *adaptation.changed_whole}
    return collect({p: layer for p, layer in layers_of(model).items() if p in chosen}, names.table)


def _module(stored: Stored, names: Names) -> str:
    return names.written(str(stored.name).removesuffix(".weight"))


def _all_modules(model: keras.Model, names: Names) -> set[str]:
    found = map(names.projection, projections_of(model))
    return {_module(stored, names) for stored in found if stored}


def _lora_settings(updates: Mapping[str, Update], all_modules: set[str]) -> dict[str, Any]:
    """PEFT's config has the commonest rank and alpha, and lists the modules with another."""
    ranks = {module: len(update.down) for module, update in updates.items()}
    alphas = {module: _plain(each.scale * ranks[module]) for module, each in updates.items()}
    rank, alpha = (collections.Counter(a.values()).most_common(1)[0][0] for a in (ranks, alphas))
    # The last part of a name is enough if it means no other module. BERT's pooler is a "dense".
    shared = {"dense"} | {module.rpartition(".")[2] for module in all_modules - updates.keys()}
    targets = {m if (end := m.rpartition(".")[2]) in shared else end for m in updates}
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: each for module, each in ranks.items() if each != rank},
        "alpha_pattern": {module: each for module, each in alphas.items() if each != alpha},
        "target_modules": sorted(targets),
        "fan_in_fan_out": any(update.is_transposed for update in updates.values()),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _plain(number: float) -> float:
    number = round(float(number), 9)
    return int(number) if number.is_integer() else number


def _base_settings(adaptation: Adaptation, origin: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint is the base only if the model had its very weights when LoRA began."""
    if adaptation.base and origin.get("checksum", adaptation.base) != adaptation.base:
        warnings.warn(
            f"The adapter names no base, since its base is no longer {origin.get('name')}: it was "
            "trained, or has an adapter merged in. Export it too, with `format=transformers`.",
            stacklevel=4,
        )
        origin = {}
    return {"base_model_name_or_path": origin.get("name"), "revision": origin.get("revision")}


def _task_settings(model: keras.Model, names: Names) -> dict[str, Any]:
    """PEFT has no task for images, speech or masked words. It finds those classes by name."""
    body = model.encoder if isinstance(model, HeadedModel) else model
    reads_text = not (isinstance(body, ImageEncoder) or getattr(body, "source_embedder", None))
    if not reads_text or isinstance(model, MaskedLanguageModel):
        task = None
    elif isinstance(model, LabelModel):
        task = "TOKEN_CLS" if model.has_token_targets else "SEQ_CLS"
    elif isinstance(body, EncoderModel):
        task = "FEATURE_EXTRACTION"
    else:
        task = "CAUSAL_LM" if isinstance(body, LanguageModel) else "SEQ_2_SEQ_LM"
    kind = {"base_model_class": names.class_name, "parent_library": "transformers"}
    return {"task_type": task, "auto_mapping": kind if names.class_name else None}


def _check_labels(model: keras.Model, adapter: Adapter) -> None:
    """A head of the right size may still mean other labels, or mean them in another way."""
    stated = adapter.label_config()
    if not (stated and isinstance(model, LabelModel)):
        return
    labels, ours = list(stated["id2label"].values()), label_config(model, Config())
    are_numbered = model.labels == [f"LABEL_{number}" for number in range(len(labels))]
    problem = stated.get("problem_type", ours["problem_type"])
    if not (labels == model.labels or are_numbered) or problem != ours["problem_type"]:
        raise InputError(
            f"its head is for {problem} of {labels!r:.100}, and the model's for "
            f"{ours['problem_type']} of {model.labels!r:.100}. `from_pretrained` of the adapter "
            "gives the model with its head"
        )


def _our_updates(model: keras.Model, adapter: Adapter, names: Names) -> list[dict[str, Factors]]:
    """Takes those of our projections out of the adapter. The parts of one module share its A."""
    groups: dict[str, dict[str, Factors]] = {}
    for path, layer in projections_of(model).items():
        stored = names.projection(path)
        name = names.short(str(stored.name)) if stored else ""
        if not (stored and (update := adapter.updates.get(name))):
            continue
        down, up = update.down.T, update.up.T
        for rule in stored.rules:
            up = up if isinstance(rule, Transpose) else rule.to_ours(up)
        shape = plain_shape(f"{path}.kernel", tuple(layer.kernel.shape))
        if (down.ndim, up.ndim) != (2, 2) or (len(down), up.shape[1]) != shape:
            raise InputError(f"its adapter was made for another model: its {name} has other sizes")
        groups.setdefault(name, {})[path] = Factors(down, up, update.scale)
    adapter.forget(updates=groups)
    return list(groups.values())


def _our_values(
    model: keras.Model, adapter: Adapter, names: Names, base: Base
) -> list[tuple[keras.Variable, np.ndarray]]:
    """Takes out what the adapter changes whole: a head, norms, biases and tables."""
    values, used = [], set()
    for path, layer, weight in weights_in(layers_of(model)):
        if layer.quantization_mode or not (stored := look_up(names.table, path)):
            continue
        tied = list(stored.names)
        if path.endswith("token_embedding.embeddings") and getattr(model, "tie_embeddings", False):
            tied += getattr(look_up(names.table, OUTPUT_TABLE), "names", ["that of the logits"])
        tied = list(map(names.short, tied))
        if not any(map(adapter.changes, tied)):
            continue
        shape = plain_shape(path, tuple(weight.shape))
        array = base.value_of(weight).astype("float32").reshape(shape)
        for rule in reversed(stored.rules):
            array = rule.to_theirs(array)
        array = _adapted(adapter, tied, array)
        for rule in stored.rules:
            array = rule.to_ours(array)
        if array.shape != shape:
            raise InputError(
                f"its {tied[0]} has another size than the model's. `from_pretrained` of the "
                "adapter gives a model with its labels and its vocabulary"
            )
        values.append((weight, array.reshape(weight.shape)))
        used.update(tied)
    adapter.forget(updates=used, whole=used)
    return values


def _adapted(adapter: Adapter, tied: list[str], array: np.ndarray) -> np.ndarray:
    """What the adapter makes of a tensor of the base, which has all these names."""
    for name in adapter.replacements.keys() & tied:
        file, stored_name = adapter.replacements[name]
        array = file.read(stored_name, "float32")
    results = []
    for name in tied:
        copy = adapter.copies.get(name)
        result = copy[0].read(copy[1], "float32") if copy else array.copy()
        update = adapter.updates.get(name)
        results.append(merged(name, result, update) if update else result)
    if not all(np.allclose(results[0], each, atol=1e-6) for each in results[1:]):
        raise InputError(
            f"its adapter makes {' and '.join(tied)} differ, and the model has one table for them. "
            "`from_pretrained` of the adapter can give the logits a table of their own"
        )
    return results[0]
