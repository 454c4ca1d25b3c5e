"""One SGD step, which unlike Adam shows the gradient's scale. As a program: on a worker."""

import sys

import keras
import numpy as np
from helpers import small_language_model, small_model, token_batch


def one_sgd_step(strategy, rows, clip_norm, language_model=False, **options):
    """The losses of `fit` and `evaluate`, then the weights."""
    x, y = keras.tree.map_structure(lambda ids: ids[:rows], token_batch(target_lengths=(9, 8, 1)))
    x = x["decoder_token_ids"] if language_model else x
    with strategy.scope():
        model = small_language_model() if language_model else small_model()
        model.compile(keras.optimizers.SGD(1.0, global_clipnorm=clip_norm), **options)
    history = model.fit(x, y, shuffle=False, verbose=0).history
    after = model.evaluate(x, y, verbose=0, return_dict=True)
    return [np.array([*history["loss"], *history["tokens"], after["loss"]]), *model.get_weights()]


if __name__ == "__main__":
    import tensorflow as tf

    np.savez(sys.argv[1], *one_sgd_step(tf.distribute.MultiWorkerMirroredStrategy(), 3, None))
