"""A model for the CTranslate2 engine."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.data.corpus import PathLike
from keras_transformer.errors import InputError, check_choice
from keras_transformer.files import has_content, replacing_folder
from keras_transformer.generation import MAX_EXTRA_TOKENS
from keras_transformer.model_folder import TOKENIZER_FILE, portable_copy
from keras_transformer.token_ids import END_ID, START_ID, UNKNOWN_ID
from keras_transformer.transformer import Transformer
from keras_transformer.translator import MAX_INPUT_TOKENS, Translator

_OPTIONS_FILE = "translate_options.json"
_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "silu": "SWISH",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
}
_SINUSOIDS = 2 * MAX_INPUT_TOKENS  # CTranslate2 reads positions from a table.


def export_ctranslate2(
    translator: Translator, folder: PathLike, *, quantization: str = "float32"
) -> Path:
    """Writes a "float32" or "int8" CTranslate2 model into a new or empty folder, and returns it.

    Beside it go the SentencePiece model, whose plain pieces the engine takes, and
    `translate_options.json`: the `translate_batch` arguments that come closest to our search.
    """
    folder = Path(folder)
    check_choice("quantization", quantization, ("float32", "int8"))
    _check_expressible(translator.model)
    if has_content(folder):
        raise InputError(f"{folder} is not empty. Choose a new folder for the export.")
    tokenizer = translator.tokenizer
    pieces = tokenizer.pieces(range(tokenizer.vocabulary_size))

    spec = _model_spec(portable_copy(translator.model))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.unk_token, spec.config.eos_token = pieces[UNKNOWN_ID], pieces[END_ID]
    spec.config.bos_token = spec.config.decoder_start_token = pieces[START_ID]
    spec.config.add_source_eos = True
    spec.validate()
    spec.optimize(quantization)
    with replacing_folder(folder) as draft:
        spec.save(str(draft))
        tokenizer.save(draft / TOKENIZER_FILE)
        (draft / _OPTIONS_FILE).write_text(json.dumps(_search_options(translator), indent=2) + "\n")
    return folder


def _search_options(translator: Translator) -> dict[str, Any]:
    # CTranslate2 divides by n^a, not by ((5 + n) / 6)^a. The slopes agree at a typical length n.
    typical_length = 20
    exponent = translator.length_penalty * typical_length / (5 + typical_length)
    # Left alone, it cuts translations at 256.
    longest = min(MAX_INPUT_TOKENS + MAX_EXTRA_TOKENS, _stored_positions(translator.model))
    return {
        "beam_size": translator.num_beams,
        "length_penalty": round(exponent, 3),
        "max_decoding_length": longest,
    }


def _stored_positions(model: Transformer) -> int:
    return model.max_length if model.positions == "learned" else _SINUSOIDS


def _check_expressible(model: Transformer) -> None:
    share = model.hidden_dim / model.num_heads
    activation = keras.activations.serialize(model.activation)
    fits = {
        f"positions={model.positions}": model.positions in ("sinusoidal", "learned", None),
        f"attention_window={model.attention_window}": model.attention_window is None,
        f"key_dim={model.key_dim}": model.key_dim in (None, share),
        f"value_dim={model.value_dim}": model.value_dim in (None, share),
        f"activation={activation}": str(activation) in _ACTIVATIONS,
    }
    if refused := [option for option, fine in fits.items() if not fine]:
        raise InputError(
            f"The CTranslate2 export cannot express {' or '.join(refused)}. "
            "Export a SavedModel instead."
        )


def _model_spec(model: Transformer) -> Any:
    try:
        from ctranslate2 import specs
    except ModuleNotFoundError:
        raise InputError("This export needs CTranslate2: pip install ctranslate2") from None

    spec = specs.TransformerSpec.from_config(
        (model.num_layers, model.num_decoder_layers),
        model.num_heads,
        pre_norm=model.normalize_first,
        activation=specs.Activation[_ACTIVATIONS[keras.activations.serialize(model.activation)]],
    )
    spec.config.layer_norm_epsilon = model.layer_norm_epsilon
    table = _array(model.token_embedding.embeddings)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = table
    spec.decoder.projection.weight = table
    _set_stack(
        spec.encoder, model.encoder_layers, model.encoder_positions, model.encoder_norm, model
    )
    _set_stack(
        spec.decoder, model.decoder_layers, model.decoder_positions, model.decoder_norm, model
    )
    return spec


def _set_stack(spec: Any, layers: list, positions: Any, norm: Any, model: Transformer) -> None:
    zeros = np.zeros((1, _stored_positions(model), model.hidden_dim), "float32")
    spec.position_encodings.encodings = _array(positions(zeros) if positions else zeros)[0]
    if norm:
        _set_norm(spec.layer_norm, norm)
    for target, layer in zip(spec.layer, layers, strict=True):
        own = layer.self_attention
        _set_linear(
            target.self_attention.linear[0], own.query_dense, own.key_dense, own.value_dense
        )
        _set_linear(target.self_attention.linear[1], own.output_dense)
        _set_norm(target.self_attention.layer_norm, layer.self_attention_residual.norm)
        if cross := getattr(layer, "cross_attention", None):
            _set_linear(target.attention.linear[0], cross.query_dense)
            _set_linear(target.attention.linear[1], cross.key_dense, cross.value_dense)
            _set_linear(target.attention.linear[2], cross.output_dense)
            _set_norm(target.attention.layer_norm, layer.cross_attention_residual.norm)
        _set_linear(target.ffn.linear_0, layer.feed_forward.intermediate_dense)
        _set_linear(target.ffn.linear_1, layer.feed_forward.output_dense)
        _set_norm(target.ffn.layer_norm, layer.feed_forward_residual.norm)


def _set_linear(spec: Any, *layers: Any) -> None:
    """Stacks dense layers into one (outputs, inputs) weight."""
    biases = [_array(layer.bias).ravel() for layer in layers]
    kernels = [_array(layer.kernel).reshape(-1, biases[0].size) for layer in layers]
    spec.weight = np.ascontiguousarray(np.concatenate(kernels, axis=1).T)
    spec.bias = np.concatenate(biases)


def _set_norm(spec: Any, norm: Any) -> None:
    spec.gamma, spec.beta = _array(norm.gamma), _array(norm.beta)


def _array(tensor: Any) -> np.ndarray:
    return ops.convert_to_numpy(tensor)
