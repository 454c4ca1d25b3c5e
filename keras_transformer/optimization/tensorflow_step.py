"""A step on TensorFlow: the same update on any number of replicas."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.backend.basics import Tensor
from keras_transformer.backend.compiling import xla_function
from keras_transformer.backend.hardware import lane_count
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.replicas import replica_count, sum_over_replicas
from keras_transformer.optimization.adam import fused
from keras_transformer.optimization.batch import Sums, Totals, WeightedBatch, add_nests
from keras_transformer.optimization.objective import Objective


def train_step(objective: Objective, data: Any) -> dict[str, Tensor]:
    model, batch = objective.model, objective.batch(data)
    if not all(layer.built for layer in model.layers):  # The step must know all weights.
        model(batch.inputs)
    # Collectives and the optimizer stay outside XLA, where a strategy can run them.
    totals = objective.totals(batch)
    compute = functools.partial(_accumulated_gradients, objective)
    gradients, sums = (xla_function(compute) if objective.fixed_shapes else compute)(batch, totals)
    if _inspects_gradients(model.optimizer):
        gradients = _total_on_first_replica(gradients)
    if gradients:  # A frozen model has none.
        fused(model.optimizer).apply(gradients, model.trainable_variables)
    return _logs(objective, sums, totals)


def test_step(objective: Objective, data: Any) -> dict[str, Tensor]:
    batch = objective.batch(data)
    totals = batch.totals()
    return _logs(objective, objective.share(batch, totals, training=False)[1], totals)


def traced_once(model: keras.Model, train_function: Callable) -> Callable:
    """Keras's `train_function`, spared the traces that it would repeat.

    TensorFlow traces a step twice if it makes variables, and again when a size first changes.
    """
    is_ready = False

    def run(batches: Any) -> Any:
        nonlocal is_ready
        if not is_ready:  # Only now, since a callback may have frozen layers before the first step.
            is_ready = True
            _build_optimizer(model)
            if _can_trace_for_all(model, spec := getattr(batches, "element_spec", None)):
                # TensorFlow keeps the inner trace, and runs it for every batch that fits the spec.
                step = tf.function(lambda batch: train_function([batch]), autograph=False)
                step.get_concrete_function(spec)
        return train_function(batches)

    return run


def _build_optimizer(model: keras.Model) -> None:
    optimizer = model.optimizer
    knows_all_weights = all(layer.built for layer in model._flatten_layers())
    if knows_all_weights and model.trainable_variables and not optimizer.built:
        with model.distribute_strategy.scope(), keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(model.trainable_variables)


def _can_trace_for_all(model: keras.Model, spec: Any) -> bool:
    """Whether the lengths vary, and no code of the user's could need to know them.

    A spec may leave open sizes that never change, and a trace for those is a tenth faster.
    """
    if spec is None or model.run_eagerly or model.steps_per_execution > 1:
        return False
    specs = tf.nest.flatten(spec, expand_composites=True)
    if not all(isinstance(each, tf.TensorSpec) and each.shape.rank for each in specs):
        return False
    may = model.objective and model.objective.is_stock and model.objective.lengths_vary
    return bool(may) and not all(each.shape[1:].is_fully_defined() for each in specs)


def logs_for_strategy(logs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Between workers, Keras averages logs along a first axis, which scalars lack."""
    if isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy):
        return {name: value[None] for name, value in logs.items()}
    return logs


def _accumulated_gradients(
    objective: Objective, batch: WeightedBatch, totals: Totals
) -> tuple[list[Tensor], Sums]:
    model = objective.model
    variables = [variable.value for variable in model.trainable_variables]
    may_split = objective.is_stock and not (objective.fixed_shapes or objective.compares_rows)
    lanes = lane_count() if may_split else 1
    parts = objective.accumulation_steps * lanes

    def gradients_of(part: WeightedBatch) -> tuple[list[Tensor], Sums]:
        with tf.GradientTape() as tape:
            loss, sums = objective.share(part, totals, training=True)
            loss = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients], sums

    if parts == 1:
        return gradients_of(batch)
    stacked = batch.split(parts)

    def add_part(state: tuple) -> tuple:
        index, so_far = state
        part = keras.tree.map_structure(lambda tensor: tf.gather(tensor, index), stacked)
        return index + 1, add_nests(so_far, gradients_of(part))

    zeros = ([tf.zeros(variable.shape, variable.dtype) for variable in variables], Sums(0.0, 0.0))
    return while_loop(lambda state: state[0] < parts, add_part, (0, zeros), lanes=lanes)[1]


def _inspects_gradients(optimizer: keras.optimizers.Optimizer) -> bool:
    """Keras clips, and looks for overflow, on each replica before it adds their gradients up."""
    return replica_count() > 1 and bool(
        isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        or optimizer.global_clipnorm
        or optimizer.clipnorm
        or optimizer.clipvalue
    )


def _total_on_first_replica(gradients: list[Tensor]) -> list[Tensor]:
    """Shows the optimizer the whole gradient once. An overflow reaches all, as inf * 0 is NaN."""
    is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
    return [total * tf.cast(is_first, total.dtype) for total in sum_over_replicas(gradients)]


def _logs(objective: Objective, sums: Sums, totals: Totals) -> dict[str, Tensor]:
    whole = Sums(*tf.unstack(sum_over_replicas(tf.stack(sums))))
    return objective.record(whole, totals.targets, replica_count())
