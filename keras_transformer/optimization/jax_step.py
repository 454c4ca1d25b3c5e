"""A step on JAX, where it is a pure function of all the variables."""

from typing import Any

import jax
import keras
from keras import ops

from keras_transformer.optimization.batch import Sums, WeightedBatch, add_nests
from keras_transformer.optimization.objective import Objective


def train_step(objective: Objective, state: tuple, data: Any) -> tuple[dict, tuple]:
    weights, others, optimizer_state, metrics = state
    model, batch = objective.model, objective.batch(data)
    with _scope(model, weights, others, metrics):
        totals, parts = objective.totals(batch), objective.accumulation_steps

    def loss_of(weights: list, others: list, metrics: list, part: WeightedBatch) -> tuple:
        with _scope(model, weights, others, metrics, optimizer_state) as scope:
            loss, sums = objective.share(part, totals, training=True)
            loss = model.optimizer.scale_loss(loss)
        others = _values(scope, model.non_trainable_variables)
        return loss, (sums, others, _values(scope, model.metrics_variables))

    def add_part(carry: tuple, part: WeightedBatch) -> tuple:
        so_far, others, metrics = carry
        gradients, (sums, others, metrics) = jax.grad(loss_of, has_aux=True)(
            weights, others, metrics, part
        )
        return (add_nests(so_far, (gradients, sums)), others, metrics), None

    zeros = (jax.tree.map(ops.zeros_like, weights), Sums(*ops.zeros((2,), "float32")))
    start = (zeros, list(others), list(metrics))
    (gradients, sums), others, metrics = jax.lax.scan(add_part, start, batch.split(parts))[0]
    weights, optimizer_state = model.optimizer.stateless_apply(optimizer_state, gradients, weights)
    with _scope(model, weights, others, metrics) as scope:
        logs = objective.record(sums, totals.targets)
    return logs, (weights, others, optimizer_state, _values(scope, model.metrics_variables))


def test_step(objective: Objective, state: tuple, data: Any) -> tuple[dict, tuple]:
    weights, others, metrics = state
    model, batch = objective.model, objective.batch(data)
    with _scope(model, weights, others, metrics) as scope:
        totals = batch.totals()
        logs = objective.record(objective.share(batch, totals, training=False)[1], totals.targets)
    return logs, (weights, others, _values(scope, model.metrics_variables))


def _scope(
    model: keras.Model,
    weights: list,
    others: list,
    metrics: list,
    optimizer_state: list | None = None,
) -> keras.StatelessScope:
    variables = model.trainable_variables + model.non_trainable_variables + model.metrics_variables
    mapping = list(zip(variables, [*weights, *others, *metrics], strict=True))
    if optimizer_state is not None:
        mapping += zip(model.optimizer.variables, optimizer_state, strict=True)
    return keras.StatelessScope(state_mapping=mapping, collect_losses=True)


def _values(scope: keras.StatelessScope, variables: list) -> list:
    return [scope.get_current_value(variable) for variable in variables]
