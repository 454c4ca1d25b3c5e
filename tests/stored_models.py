"""The programs that made `fixtures/models-v1`. Between them they use every layer and option."""

import keras
import numpy as np

import keras_transformer as kt

IDS = np.array([[5, 6, 7, 8, 3], [9, 3, 0, 0, 0]], "int32")
PAIR = {"encoder_token_ids": IDS, "decoder_token_ids": IDS[::-1]}
SIZES = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 6}
DROPOUTS = {"dropout": 0.1, "attention_dropout": 0.2, "activation_dropout": 0.3}


def own_model():
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(12, 8, mask_zero=True)(ids)
    x = kt.LearnedPositionalEncoding(9)(kt.PositionalEncoding(max_wavelength=50)(x))
    memory = kt.EncoderLayer(6, 2, key_dim=3, value_dim=5, activation="gelu", **DROPOUTS)(x)
    x = kt.DecoderLayer(6, 2, positions="alibi", attention_block_size=2)(x, memory)
    x = kt.DecoderLayer(6, 2, positions="rotary", normalize_first=True, attention_window=2)(x)
    x = kt.MultiHeadAttention(2, 4, 3, 0.1, False, positions="rotary", use_xla=True)(x, memory)
    return keras.Model(ids, kt.FeedForward(6, activation="silu", activation_dropout=0.1)(x))


BUILDERS = {
    "own": own_model,
    "compiled": lambda: kt.Transformer(12, **SIZES | DROPOUTS),
    "learned": lambda: kt.Transformer.from_preset(
        "tiny", 12, **SIZES, positions="learned", max_length=9, num_decoder_layers=2
    ),
    "rotary": lambda: kt.Transformer(
        12, **SIZES, positions="rotary", key_dim=6, value_dim=3, activation="gelu", use_xla=True
    ),
    "alibi": lambda: kt.Transformer(
        12, **SIZES, positions="alibi", attention_block_size=2, attention_window=3
    ),
    "unordered": lambda: kt.Transformer(12, **SIZES, positions=None, layer_norm_epsilon=0.1),
}


def outputs_of(model):
    if isinstance(model, kt.Transformer):
        token_ids, scores = model.search(IDS, num_beams=2, max_extra_tokens=2)
        found = {"outputs": model(PAIR), "token_ids": token_ids, "scores": scores}
    else:
        found = {"outputs": model(IDS)}
    return {name: keras.ops.convert_to_numpy(value) for name, value in found.items()}
