"""Building a family's model, and filling in its weights one at a time."""

import math
import re
import warnings
from typing import Any

import keras
import numpy as np

from keras_transformer.layers.sublayers import named_sublayers
from keras_transformer.pretrained import bart, bert, gpt2, llama, marian, t5
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.family import Config, Family
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import PathLike

FAMILIES = {m.__name__.rpartition(".")[2]: m.FAMILY for m in (t5, marian, bart, bert, gpt2, llama)}
_OUTPUT_PROJECTION = "lm_head.weight"
_TASK_HEAD = r"(classifier|classification_head|qa_outputs|score|multiple_choice_head)\..*"


def from_pretrained(name_or_folder: PathLike, **overrides: Any) -> keras.Model:
    """A checkpoint of Hugging Face Transformers as one of our three models, in float32.

    T5, Marian and BART give a `Transformer`, BERT an `EncoderModel`, and GPT-2 and LLaMA a
    `LanguageModel`.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder of `save_pretrained`.
        **overrides: Arguments of the model that change no weight, such as `dropout` or `dtype`.
    """
    return load_model(Checkpoint(name_or_folder), overrides)


def load_model(checkpoint: Checkpoint, overrides: dict[str, Any]) -> keras.Model:
    config = Config(checkpoint.config)
    try:
        if str(config["model_type"]) not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise InputError(f"its family is {config['model_type']!r:.80}, and we know {known}")
        family = FAMILIES[config["model_type"]]
        config.require(quantization_config=None, pruned_heads=None)
        arguments = family.arguments(config)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot import {checkpoint.name}: {error}.") from None
    names = checkpoint.open_weights(family.prefix)
    if hasattr(family.model, "generate"):
        arguments["recipe"] = "pretrained"
        if _OUTPUT_PROJECTION in names:
            arguments["tie_embeddings"] = _is_tied(checkpoint, family, names)
        elif not config.get("tie_word_embeddings", True):
            arguments["tie_embeddings"] = False  # And so it is reported as missing.
    model = family.model(**arguments | overrides)
    _check_left_over(checkpoint, family, names - _fill(model, checkpoint, family, names))
    return model


def _is_tied(checkpoint: Checkpoint, family: Family, names: set[str]) -> bool:
    tables = [name for name in _their_names(family, "token_embedding.embeddings") if name in names]
    return bool(tables) and np.array_equal(
        checkpoint.read(tables[0]), checkpoint.read(_OUTPUT_PROJECTION)
    )


def _fill(model: keras.Model, checkpoint: Checkpoint, family: Family, names: set[str]) -> set[str]:
    """Assigns every weight. Returns the names that are accounted for."""
    used = {_OUTPUT_PROJECTION}
    layers = (each for each in named_sublayers(model) if not any(named_sublayers(each[1])))
    for path, weight in ((f"{path}.{w.name}", w) for path, layer in layers for w in layer.weights):
        candidates, shape = _their_names(family, path), tuple(weight.shape)
        used.update(candidates)
        if name := next((name for name in candidates if name in names), None):
            array = family.convert(path, checkpoint.read(name), model)
            is_linear = weight.name == "kernel" and family.linear_kernels
            array = array.T if is_linear or name == _OUTPUT_PROJECTION else array
            if array.size != math.prod(shape) or not _same_rows(array.shape, shape):
                raise InputError(
                    f"Cannot import {checkpoint.name}: its {name} does not fit the shape {shape} "
                    "that its config and the overrides give."
                )
        elif (implied := family.implied(path, shape, Config(checkpoint.config))) is not None:
            array = implied
        else:
            missing = candidates[0] if candidates else f"weight for our {path}"
            raise InputError(f"Cannot import {checkpoint.name}: it has no {missing}.")
        weight.assign(array.reshape(shape))
    return used


def _same_rows(theirs: tuple, ours: tuple) -> bool:
    """Ours may split either axis of a matrix into heads."""
    return len(theirs) < 2 or theirs[0] in (1, ours[0], math.prod(ours[:-1]))


def _their_names(family: Family, path: str) -> list[str]:
    layer, _, weight = path.rpartition(".")
    if weight == "reverse_embeddings":
        return [_OUTPUT_PROJECTION]
    number = re.search(r"\d+|$", layer)[0]  # type: ignore[index]
    modules = family.layers.get(re.sub(r"\d+", "{}", layer), "").replace("{}", number)
    suffix = "" if layer == "output_bias" else ".bias" if weight in ("bias", "beta") else ".weight"
    return [module + suffix for module in modules.split("|") if module]


def _check_left_over(checkpoint: Checkpoint, family: Family, names: set[str]) -> None:
    left = sorted(name for name in names if not re.fullmatch(family.unused, name))
    if unknown := [name for name in left if not re.fullmatch(_TASK_HEAD, name)]:
        raise InputError(
            f"Cannot import {checkpoint.name}: our model has no place for {len(unknown)} of its "
            f"weights, such as {unknown[0]}."
        )
    if left:
        warnings.warn(f"The task head of {checkpoint.name} is left out: {left}.", stacklevel=4)
