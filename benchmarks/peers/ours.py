"""keras_transformer, through its public interface."""

from keras_fit import fit_works, layer_works
from protocol import serve, translation_works

import keras_transformer as kt


def training(job):
    dtype = "mixed_bfloat16" if job.bfloat16 else "float32"
    model = kt.Transformer(**job.shape, dtype=dtype, use_xla=job.gpu)
    model.compile()
    return fit_works(model, job)


def layer(job):
    return layer_works(kt.EncoderLayer(job.intermediate_dim, job.num_heads, job.dropout), job)


def decoding(job):
    return translation_works(job, kt.Translator.load(f"{job.folder}/model").translate)


serve(training=training, layer=layer, decoding=decoding)
