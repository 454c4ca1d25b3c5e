"""What there is to run on."""

import os

from keras_transformer.backend import BACKEND
from keras_transformer_runtime.machine import core_count

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax

# Each lane holds a batch or a gradient of its own, and with more each would get too little work.
MOST_LANES = 4
OUT_OF_MEMORY: tuple[type[Exception], ...] = (MemoryError,)
if BACKEND == "tensorflow":
    OUT_OF_MEMORY += (tf.errors.ResourceExhaustedError,)


def has_gpu() -> bool:
    if BACKEND == "tensorflow":
        return bool(tf.config.list_physical_devices("GPU"))
    return BACKEND == "jax" and jax.default_backend() == "gpu"


def prefers_xla() -> bool:
    """Whether to decode under XLA. On a CPU, TensorFlow is faster with shapes that change."""
    return BACKEND == "jax" or has_gpu()


def suits_lanes() -> bool:
    """Whether each core should take its own part of the work, instead of a share of every op."""
    return core_count() <= MOST_LANES and not has_gpu()


def lane_count() -> int:
    """How many pieces of work to run side by side: one a core, if each op has just one thread."""
    if BACKEND != "tensorflow" or has_gpu():
        return 1
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    one_thread_an_op = str(threads or os.environ.get("TF_NUM_INTRAOP_THREADS")) == "1"
    return min(core_count(), MOST_LANES) if one_thread_an_op else 1
