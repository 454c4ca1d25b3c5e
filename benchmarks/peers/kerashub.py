"""KerasHub's layers, with dropout where the paper has it and a loss without one-hot targets."""

import keras
import keras_hub
from keras import ops
from keras_fit import fit_works, layer_works
from protocol import serve


def without_attention_dropout(layer, *shapes):
    layer.build(*shapes)
    for each in layer._flatten_layers():
        if isinstance(each, keras.layers.MultiHeadAttention):
            each._dropout = each._dropout_layer.rate = 0.0
    return layer


def smoothed_loss(targets, logits):
    targets = ops.cast(targets, "int32")
    plain = ops.sparse_categorical_crossentropy(targets, logits, from_logits=True)
    spread = ops.logsumexp(logits, axis=-1) - ops.mean(logits, axis=-1)
    real = ops.cast(targets > 0, "float32")
    return ops.sum((0.9 * plain + 0.1 * spread) * real) / ops.sum(real)


def training(job):
    size, width = job.shape["vocabulary_size"], job.shape["hidden_dim"]
    options = [job.shape[name] for name in ("intermediate_dim", "num_heads", "dropout")]
    shape = (None, None, width)
    embedding = keras.layers.ReversibleEmbedding(size, width)
    inputs = {
        n: keras.Input((None,), dtype="int32", name=n)
        for n in ("encoder_token_ids", "decoder_token_ids")
    }

    def embed(ids):
        x = embedding(ids) * width**0.5
        return keras.layers.Dropout(options[2])(x + keras_hub.layers.SinePositionEncoding()(x))

    memory, x = map(embed, inputs.values())
    source_mask, target_mask = (ops.not_equal(ids, 0) for ids in inputs.values())
    for _ in range(job.shape["num_layers"]):
        encoder = without_attention_dropout(keras_hub.layers.TransformerEncoder(*options), shape)
        memory = encoder(memory, padding_mask=source_mask)
    for _ in range(job.shape["num_layers"]):
        decoder = without_attention_dropout(
            keras_hub.layers.TransformerDecoder(*options), shape, shape
        )
        x = decoder(x, memory, decoder_padding_mask=target_mask, encoder_padding_mask=source_mask)
    model = keras.Model(inputs, embedding(x, reverse=True))
    model.compile(keras.optimizers.Adam(1e-5), smoothed_loss, jit_compile=job.xla)
    return fit_works(model, job)


def layer(job):
    encoder = keras_hub.layers.TransformerEncoder(job.intermediate_dim, job.num_heads, job.dropout)
    return layer_works(without_attention_dropout(encoder, (None, None, job.hidden_dim)), job)


serve(training=training, layer=layer)
