"""A step on TensorFlow: the same update on any number of replicas."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.backend.basics import Index, Tensor
from keras_transformer.backend.compiling import xla_function
from keras_transformer.backend.hardware import has_gpu, lane_count
from keras_transformer.backend.loops import while_loop
from keras_transformer.backend.replicas import replica_count, sum_over_replicas
from keras_transformer.backend.two_passes import Calls
from keras_transformer.layers.block import Block
from keras_transformer.layers.shared_traces import sharing_traces
from keras_transformer.optimization.adam import fused
from keras_transformer.optimization.batch import Sums, Totals, WeightedBatch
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
    with _sharing_traces(objective):
        sums = objective.share(batch, totals, training=False)[1]
    return _logs(objective, sums, totals)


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
    steps = objective.accumulation_steps

    def gradients_of(part: WeightedBatch) -> tuple[list[Tensor], Sums]:
        # By itself, a tape would also watch the weights that Keras has frozen.
        tape = tf.GradientTape(watch_accessed_variables=False)
        with _sharing_traces(objective, lanes), tape:
            tape.watch(variables)
            loss, sums = objective.share(part, totals, training=True)
            loss = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients], sums

    if steps == lanes == 1:
        return gradients_of(batch)
    stacked = batch.split(steps * lanes)
    # TensorFlow copies one trace for each lane. It would take far longer to optimize a loop.
    is_copied = lanes > 1 and not tf.executing_eagerly()
    in_lane = tf.function(gradients_of, autograph=False) if is_copied else gradients_of

    def part(index: Index) -> WeightedBatch:
        return keras.tree.map_structure(lambda tensor: tf.gather(tensor, index), stacked)

    def side_by_side(step: Index) -> tuple[list[Tensor], Sums]:
        results = [in_lane(part(step * lanes + lane)) for lane in range(lanes)]
        return _added(results) if lanes > 1 else results[0]

    def add_step(state: tuple) -> tuple:
        step, so_far = state
        return step + 1, _added([so_far, side_by_side(step)])

    if steps == 1:
        return side_by_side(0)
    zeros = ([tf.zeros(variable.shape, variable.dtype) for variable in variables], Sums(0.0, 0.0))
    return while_loop(lambda state: state[0] < steps, add_step, (0, zeros))[1]


def _added(nests: list) -> Any:
    return tf.nest.map_structure(lambda *tensors: tf.raw_ops.AddN(inputs=tensors), *nests)


def _sharing_traces(objective: Objective, lanes: int = 1) -> contextlib.AbstractContextManager:
    """A user's own `call` might take a gradient itself, and so need second derivatives."""
    layers = objective.model._flatten_layers()
    modules = (type(each).call.__module__ for each in layers if isinstance(each, keras.Model))
    is_ours = all(module.startswith(("keras_transformer.", "keras.")) for module in modules)
    blocks = [layer for layer in layers if is_ours and isinstance(layer, Block)]
    calls = Calls(inline=objective.fixed_shapes or has_gpu(), in_one_thread=lanes > 1)
    return sharing_traces(blocks, calls)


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
