"""keras_transformer, through its public interface."""

import keras
import numpy as np
from keras_fit import fit_works, layer_works
from protocol import learning_works, serve, translation_works

import keras_transformer as kt


def training(job):
    dtype = "mixed_bfloat16" if job.bfloat16 else "float32"
    model = kt.Transformer(**job.shape, dtype=dtype, use_xla=job.gpu)
    model.compile()
    return fit_works(model, job)


def learning(job):
    model = kt.Transformer(**job.shape)
    rate = kt.TransformerSchedule(512, job.warmup_steps, peak_learning_rate=job.peak_rate)
    model.compile(keras.optimizers.Adam(rate, 0.9, 0.98, 1e-9))

    def named(source, late):
        return {"encoder_token_ids": source, "decoder_token_ids": late}

    def summed_loss(source, late, target):
        logits = model(named(source, late))
        losses = keras.ops.sparse_categorical_crossentropy(target, logits, from_logits=True)
        return np.array(losses)[target > 0].sum()

    def train(source, late, target):
        model.train_on_batch(named(source, late), target)

    return learning_works(job, train, summed_loss)


def layer(job):
    return layer_works(kt.EncoderLayer(job.intermediate_dim, job.num_heads, job.dropout), job)


def decoding(job):
    return translation_works(job, kt.Translator.load(job.model).translate)


serve(training=training, learning=learning, layer=layer, decoding=decoding)
