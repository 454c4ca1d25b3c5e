"""The programs that made `fixtures/models-v*`. Between them they use every layer and option."""

import keras
import numpy as np

import keras_transformer as kt
from keras_transformer.models.lora import use_keras_lora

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


def own_model_with_newer_options():
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(12, 8, mask_zero=True)(ids)
    memory = kt.EncoderLayer(6, 2, 0.1, attention_method=kt.attention.Linformer(9, 3), **LLAMA)(x)
    x = kt.DecoderLayer(6, 2, 0.1, positions="rotary", **LLAMA | ROTARY)(x, memory)
    x = kt.MultiHeadAttention(
        2, 4, dropout=0.1, positions="rotary", num_key_value_heads=1, output_gain=0.5, **ROTARY
    )(x, x)
    return keras.Model(ids, kt.FeedForward(6, gated=True, use_bias=False, output_gain=0.5)(x))


def with_lora(model):
    model.enable_lora(2, alpha=3)
    use_keras_lora(model)  # The stored list of weights has its shapes.
    return model


def attending(kind, method, **options):
    return lambda: kind(12, **SIZES, attention_method=method, **options)


LLAMA = {"gated": True, "activation": "silu", "use_bias": False, "norm": "rms"}
LLAMA |= {"normalize_first": True, "num_key_value_heads": 1}
ROTARY = {"rotary_base": 50, "rotary_pairing": "adjacent"}
BERT = {"positions": "learned", "max_length": 16, "activation": "gelu_tanh"}
BERT |= {"scale_embeddings": False, "normalize_embeddings": True}
T5 = {"positions": "bucketed", "num_buckets": 4, "max_bucket_distance": 5, "recipe": "pretrained"}
HEAD = {"tie_embeddings": False, "use_output_bias": True, "output_scale": 0.5}
NEWER_BUILDERS = {
    "own": own_model_with_newer_options,
    "encoder": lambda: kt.EncoderModel(12, **SIZES | DROPOUTS | BERT, num_segments=3),
    "language": lambda: kt.LanguageModel(
        12, **SIZES | DROPOUTS | LLAMA | ROTARY | HEAD, positions="rotary", pad_token_id=None
    ),
    "bucketed": lambda: kt.Transformer(
        12, **SIZES | DROPOUTS | LLAMA | T5 | HEAD, normalize_embeddings=True, start_token_id=0
    ),
    "lora": lambda: with_lora(
        kt.LanguageModel(12, **SIZES | DROPOUTS | BERT | {"num_layers": 2}, end_token_id=3)
    ),
    "longformer": attending(
        kt.LanguageModel, kt.attention.Longformer(2, global_tokens=1), attention_dropout=0.2
    ),
    "bigbird": attending(kt.EncoderModel, kt.attention.BigBird(1, random_blocks=1, seed=3)),
    "linformer": attending(kt.EncoderModel, kt.attention.Linformer(9, 3), normalize_first=True),
    "performer": attending(kt.LanguageModel, kt.attention.Performer(6, seed=3)),
    "reformer": attending(kt.EncoderModel, kt.attention.Reformer(2, num_hashes=3, seed=3)),
}


def own_model_with_keras_options():
    ids, options = keras.Input((None,), dtype="int32"), {"kernel_regularizer": "l2", "seed": 1}
    encoder = kt.EncoderModel(12, **SIZES | DROPOUTS)
    x = kt.DecoderLayer(6, 2, 0.1, bias_initializer="ones", **options)(
        encoder(ids), use_causal_mask=False
    )
    grid = kt.MultiHeadAttention(2, 4, output_shape=(2, 8), sliding_window=2, **options)(x, x)
    grid = kt.MultiHeadAttention(2, 4, attention_axes=2, use_gate=True, dropout=0.1)(grid, grid)
    return keras.Model(ids, encoder.token_embedding(grid[:, :, 0], reverse=True))


FRAMES = np.sin(np.arange(36, dtype="float32")).reshape(2, 6, 3)
NEWEST_BUILDERS = {
    "own": own_model_with_keras_options,
    "speech": lambda: kt.Transformer(
        12,
        **SIZES | DROPOUTS | BERT,
        source_embedder=kt.SpeechEmbedding(3, 8),
        max_decoder_length=9,
    ),
}


def inputs_of(model):
    if getattr(model, "source_embedder", None):
        return {"encoder_inputs": FRAMES, "decoder_token_ids": IDS}
    if isinstance(model, kt.EncoderModel):
        return {"token_ids": IDS, "segment_ids": IDS % model.num_segments}
    return PAIR if isinstance(model, kt.Transformer) else IDS


def outputs_of(model):
    found = {"outputs": model(inputs_of(model))}
    if isinstance(model, kt.Transformer):
        source = inputs_of(model)[model.input_names[0]]
        found["token_ids"], found["scores"] = model.search(source, num_beams=2, max_extra_tokens=2)
    if isinstance(model, kt.LanguageModel):
        found["token_ids"] = model.generate(IDS, max_new_tokens=4)
    return {name: keras.ops.convert_to_numpy(value) for name, value in found.items()}


def outputs_with_dropout(model):
    """Seeds are numbered in the order of the variables, so another order drops other values."""
    seeds = [each for each in model.variables if each.name == "seed_generator_state"]
    for number, seed in enumerate(seeds):
        seed.assign([number, 0])
    return keras.ops.convert_to_numpy(model(inputs_of(model), training=True))


# The run that made `fixtures/lora-v2` from `fixtures/imported-v2/t5`
LORA_RUN = {"lora_rank": 2, "steps": 4, "checkpoint_every": 2, "batch_tokens": 400}
LORA_RUN |= {"warmup_steps": 0, "learning_rate": 0.02, "tensorboard": False}

# The runs of `fixtures/unfinished-v2`, with paths from `fixtures`. SIGTERM ended each one early,
# and `NAME.npz` has the weights of the model that the same release then reached by resuming it.
_SHORT = {"steps": 8, "checkpoint_every": 2, "batch_tokens": 100, "warmup_steps": 2}
_SHORT |= {"learning_rate": 0.01, "tensorboard": False}
_LABELS = {"init_from": "tasks-v2/classify", "table": "unfinished-v2/labels.tsv"}
UNFINISHED_RUNS = {
    "classify": _SHORT | _LABELS | {"valid_table": "unfinished-v2/labels.tsv"},
    "classify-lora": _SHORT | _LABELS | {"lora_rank": 2},
    "tag": _SHORT | {"init_from": "tasks-v2/tag", "table": "unfinished-v2/entities.jsonl"},
    "generate-lora": _SHORT
    | {"init_from": "generator-v2", "table": "generator-v2/chats.jsonl", "lora_rank": 2},
}

# The run that made `fixtures/lora-v3`, whose checkpoints lack the frozen weights
ADAPTER_RUN = _SHORT | _LABELS | {"steps": 4, "lora_rank": 2, "lora_alpha": 3, "average_last": 1}
ADAPTER_RUN |= {"lora_targets": ("Wqkv", "intermediate", "output")}

# The run that made `fixtures/held-out-v2/run`, with paths from `fixtures`
HELD_OUT_RUN = _SHORT | {"init_from": "tasks-v2/classify", "table": "held-out-v2/labels.tsv"}
HELD_OUT_RUN |= {"steps": 4, "class_weight": "balanced"}

# The run that made `fixtures/read-by-position-v2/run`, whose token cache is stored with it
READ_BY_POSITION_RUN = SIZES | _SHORT | {"steps": 2, "vocabulary_size": 320, "dropout": 0.0}
