"""The wait for TensorFlow's first step, which is the time to trace and to optimize its graph."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.backend.grappler import fewer_passes


def quick_to_start(model: keras.Model, function: Callable, *, trains: bool) -> Callable:
    """Keras's `train_function` or `test_function`, spared the work that it would repeat.

    TensorFlow traces a step twice if it makes variables, and again when a size first changes.
    """
    is_ready = False

    def run(batches: Any) -> Any:
        nonlocal is_ready
        with fewer_passes():
            if not is_ready:  # Not sooner, since a callback may freeze layers before a first step.
                is_ready = True
                if trains:
                    _build_optimizer(model)
                _trace_for_all_sizes(model, function, getattr(batches, "element_spec", None))
            return function(batches)

    return run


def _build_optimizer(model: keras.Model) -> None:
    optimizer = model.optimizer
    knows_all_weights = all(layer.built for layer in model._flatten_layers())
    if knows_all_weights and model.trainable_variables and not optimizer.built:
        with model.distribute_strategy.scope(), keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(model.trainable_variables)


def _trace_for_all_sizes(model: keras.Model, function: Callable, spec: Any) -> None:
    """TensorFlow keeps the inner trace, and runs it for every batch that fits the spec."""
    is_stock = model.objective and model.objective.is_stock
    if spec is None or not is_stock or model.run_eagerly or model.steps_per_execution > 1:
        return
    specs = tf.nest.flatten(spec, expand_composites=True)
    if not all(isinstance(each, tf.TensorSpec) and each.shape.rank for each in specs):
        return
    if all(each.shape.is_fully_defined() for each in specs):
        return
    # A user's code may need a size that is left open, and say so in any way. Keras then traces
    # for the batch, where a real fault shows again.
    with contextlib.suppress(Exception):
        tf.function(lambda batch: function([batch]), autograph=False).get_concrete_function(spec)
