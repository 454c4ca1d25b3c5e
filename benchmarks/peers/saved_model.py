"""Our SavedModel, loaded without the package."""

import tensorflow as tf
import tensorflow_text  # noqa: F401
from protocol import serve, translation_works


def decoding(job):
    loaded = tf.saved_model.load(f"{job.folder}/saved_model/1")
    return translation_works(
        job, lambda lines: loaded.signatures["serving_default"](text=tf.constant(lines))
    )


serve(decoding=decoding)
