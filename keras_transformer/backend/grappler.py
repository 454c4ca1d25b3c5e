"""Grappler, which optimizes a TensorFlow graph before its first run."""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager.context import FunctionCallOptions, context

from keras_transformer.backend.hardware import has_gpu


@contextlib.contextmanager
def fewer_passes() -> Iterator[None]:
    """For this thread's calls meanwhile, leaves out the passes that a training step can spare.

    `tf.config.optimizer` would change them for the whole process. What the user set there stays.
    """
    usual = context().function_call_options
    config = _with_fewer_passes(usual.config_proto_serialized)
    context().function_call_options = FunctionCallOptions(usual.executor_type, config)
    try:
        yield
    finally:
        context().function_call_options = usual


@functools.cache
def _with_fewer_passes(usual: bytes) -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto.FromString(usual)
    passes = config.graph_options.rewrite_options
    passes.meta_optimizer_iterations = passes.meta_optimizer_iterations or passes.ONE
    if not has_gpu():  # These two study the whole graph, and then change nothing on a CPU.
        passes.layout_optimizer = passes.layout_optimizer or passes.OFF
        passes.memory_optimization = passes.memory_optimization or passes.NO_MEM_OPT
    return config
