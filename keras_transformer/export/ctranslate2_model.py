"""A model for the CTranslate2 engine."""

import json
import warnings
from pathlib import Path
from typing import Any

from keras_transformer.export.ctranslate2_spec import (
    check_expressible,
    model_spec,
    stored_positions,
)
from keras_transformer.models.copies import portable
from keras_transformer.translation.translator import Translator
from keras_transformer_runtime.engine_options import engine_options
from keras_transformer_runtime.errors import InputError, check_choice
from keras_transformer_runtime.files import PathLike, has_content, replacing_folder
from keras_transformer_runtime.options import group_of, takes
from keras_transformer_runtime.search_options import SearchOptions
from keras_transformer_runtime.settings import write_settings, write_tokenizer

_OPTIONS_FILE = "translate_options.json"


@takes(SearchOptions, as_overrides=True)
def export_ctranslate2(
    translator: Translator, folder: PathLike, *, quantization: str = "float32", **options: Any
) -> Path:
    """Writes a "float32" or "int8" CTranslate2 model into a new or empty folder, and returns it.

    Beside it go the SentencePiece model, whose plain pieces the engine takes, and
    `translate_options.json`: the `translate_batch` arguments that come closest to our search.
    """
    folder, search = Path(folder), group_of(SearchOptions, translator).overridden(**options)
    check_choice("quantization", quantization, ("float32", "int8"))
    check_expressible(translator.model)
    if has_content(folder):
        raise InputError(f"{folder} is not empty. Choose a new folder for the export.")
    tokenizer, ids = translator.tokenizer, translator.tokenizer.special_ids
    pieces = tokenizer.pieces(range(tokenizer.vocabulary_size))

    spec = model_spec(portable(translator.model))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.unk_token, spec.config.eos_token = pieces[ids.unknown], pieces[ids.end]
    spec.config.bos_token = spec.config.decoder_start_token = pieces[ids.start]
    spec.config.add_source_eos = True
    spec.validate()
    spec.optimize(quantization)
    arguments = engine_options(search, tokenizer, stored_positions(translator.model))
    with replacing_folder(folder) as draft:
        spec.save(str(draft))
        write_tokenizer(draft, tokenizer)
        write_settings(draft, search)
        (draft / _OPTIONS_FILE).write_text(json.dumps(arguments, indent=2) + "\n")
    if search.target_prefix:
        warnings.warn(
            f"{_OPTIONS_FILE} cannot hold the `target_prefix`: give the engine its pieces with "
            "each sentence.",
            stacklevel=3,
        )
    return folder
