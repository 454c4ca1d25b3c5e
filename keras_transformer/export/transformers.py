"""An imported model, back in the files of Hugging Face Transformers."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_transformer.errors import InputError, writing_to
from keras_transformer.files import PathLike, has_content, local_path, replacing_folder
from keras_transformer.layers.base import arguments_of
from keras_transformer.models.embedding_model import EmbeddingModel
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.headed_model import HeadedModel
from keras_transformer.pretrained import generation_config
from keras_transformer.pretrained.catalog import family_of
from keras_transformer.pretrained.conversion import transformers_weights
from keras_transformer.pretrained.family import PREPROCESSOR_KEY, Config, Family
from keras_transformer.pretrained.head_export import head_config, head_of, head_weights
from keras_transformer.pretrained.repository import write_file
from keras_transformer.pretrained.sentence_transformers import module_files
from keras_transformer.tasks.task import Task, check_has_model, part_of
from keras_transformer.tokenizers.json_tokenizer import JsonTokenizer
from keras_transformer.tokenizers.tokenizer import Tokenizer

# Arguments that change no output outside training, or of which the weights tell
_FREE = {"dropout", "attention_dropout", "activation_dropout", "head_dropout", "recipe", "use_xla"}
_FREE |= {"attention_block_size", "pad_token_id", "tie_embeddings", "num_decoder_layers"}
_FREE |= {"encoder", "labels", "problem_type", "source_embedder"}
# Entries of the imported config that would contradict the new files
_OUTDATED = ("torch_dtype", "auto_map", "_name_or_path", "num_labels", "_num_labels")


def export_transformers(source: Task[Any] | keras.Model, folder: PathLike) -> Path:
    """Writes what Transformers' `from_pretrained` opens into a new or empty folder, and returns it.

    The weights are float32 safetensors, with any head, and with LoRA merged in. An embedding model
    also gets the files of sentence-transformers.

    Args:
        source: A task or a model that was imported, and may have been trained since. Only a task
            has a tokenizer to write.
        folder: Where the files go.
    """
    folder = local_path(folder)
    if isinstance(source, Task):
        check_has_model(source, "be exported again")
    model = source.model if isinstance(source, Task) else source
    stored = getattr(source, "checkpoint_config", None) or getattr(model, "checkpoint_config", None)
    if not stored:
        raise InputError(
            "Only an imported model can go to Transformers, since the checkpoint's config.json "
            "goes with it. This one has none: it was trained from nothing, or was imported before "
            "that file was kept."
        )
    if has_content(folder):
        raise InputError(f"{folder} is not empty. Choose a new folder for the export.")
    config = Config(stored)
    family = family_of(config)
    files = _model_files(model, family, config)
    if isinstance(model, EmbeddingModel):
        files |= module_files(model, model.encoder.max_length)
    if isinstance(source, Task):
        if family.tokenizer_files and isinstance(source.tokenizer, Tokenizer):
            files |= family.tokenizer_files(source.tokenizer)
        elif isinstance(source.tokenizer, JsonTokenizer):
            files |= source.tokenizer.files_for_transformers()
        else:
            files |= source.tokenizer.files
        if own_files := getattr(part_of(source, "exporting"), "to_transformers", None):
            files |= own_files(source, files)
    with writing_to(folder), replacing_folder(folder) as draft:
        for name, content in files.items():
            write_file(draft / name, content)
    return folder


def _model_files(model: keras.Model, family: Family, config: Config) -> dict[str, Any]:
    bare = model.encoder if isinstance(model, HeadedModel) else model
    _check_arguments(bare, family.arguments(config), "Import it without that argument.")
    tensors = transformers_weights(bare, config)
    entries = {key: value for key, value in config.items() if key not in _OUTDATED}
    entries |= {"architectures": [family.class_name], "dtype": "float32"}
    if head := head_of(model, config):
        _check_arguments(model, head.arguments, "`from_pretrained` with `labels` makes its head.")
        tensors |= head_weights(model, head)
        entries |= head_config(model, head, config)
    elif isinstance(bare, EncoderModel):
        tensors = {name.removeprefix(family.prefix): array for name, array in tensors.items()}
    keys = (generation_config.KEY, PREPROCESSOR_KEY)  # Each holds a file of that name.
    beside = {f"{key}.json": content for key in keys if (content := entries.pop(key, None))}
    return {"config.json": entries, "model.safetensors": tensors} | beside


def _check_arguments(model: keras.Model, theirs: Mapping[str, Any], advice: str) -> None:
    """Their config must describe this very model."""
    declared = inspect.signature(type(model).__init__).parameters
    for name, value in arguments_of(model).items():
        expected = theirs.get(name, declared[name].default if name in declared else value)
        if name not in _FREE and value != expected:
            raise InputError(
                f"Transformers' model would differ from this one, whose {name} is {value!r:.80} "
                f"and not {expected!r:.80}. {advice}"
            )
