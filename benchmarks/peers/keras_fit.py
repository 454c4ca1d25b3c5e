"""Training through `fit`, in the same way for our layers and for KerasHub's."""

import keras
from protocol import batches, sequences


def fit_works(model, job):
    def dataset(steps):
        def generate():
            for source, late, target in steps:
                yield {"encoder_token_ids": source, "decoder_token_ids": late}, target

        if keras.backend.backend() != "tensorflow":
            return generate
        import tensorflow as tf

        def batch_at(index):  # As `translation_dataset` does it
            arrays = tf.numpy_function(lambda index: steps[index], [index], [tf.int32] * 3)
            source, late, target = (tf.ensure_shape(ids, [None, None]) for ids in arrays)
            return {"encoder_token_ids": source, "decoder_token_ids": late}, target

        options = tf.data.Options()
        options.autotune.enabled = False
        data = tf.data.Dataset.range(len(steps)).map(batch_at)
        return lambda: data.with_options(options)

    works = {work: (dataset(steps), len(steps)) for work, steps in batches(job).items()}
    return lambda work: model.fit(
        works[work][0](), steps_per_epoch=works[work][1], shuffle=False, verbose=0
    )


def layer_works(layer, job):
    inputs = keras.Input((None, job.hidden_dim))
    model = keras.Model(inputs, layer(inputs))
    model.compile("sgd", "mse", jit_compile=job.xla)
    data = {work: sequences(job, work) for work in ("first", "Length 128", "Length 1024")}
    return lambda work: [model.train_on_batch(data[work], data[work]) for _ in range(job.steps)]
