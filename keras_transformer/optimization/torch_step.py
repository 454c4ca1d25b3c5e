"""A step on PyTorch."""

from typing import Any

import keras
import torch

from keras_transformer.backend.basics import Tensor
from keras_transformer.optimization.batch import Sums, add_nests
from keras_transformer.optimization.objective import Objective


def train_step(objective: Objective, data: Any) -> dict[str, Tensor]:
    model, batch = objective.model, objective.batch(data)
    totals, parts = objective.totals(batch), objective.accumulation_steps
    stacked, so_far = batch.split(parts), Sums(0.0, 0.0)
    model.zero_grad()
    for index in range(parts):
        part = keras.tree.map_structure(lambda tensor, index=index: tensor[index], stacked)
        loss, sums = objective.share(part, totals, training=True)
        if loss.requires_grad:  # A frozen model has no gradients.
            model.optimizer.scale_loss(loss).backward()
        so_far = add_nests(so_far, Sums(*(total.detach() for total in sums)))
    variables = model.trainable_variables
    with torch.no_grad():
        model.optimizer.apply([variable.value.grad for variable in variables], variables)
    return objective.record(so_far, totals.targets)


@torch.no_grad()
def test_step(objective: Objective, data: Any) -> dict[str, Tensor]:
    batch = objective.batch(data)
    totals = batch.totals()
    return objective.record(objective.share(batch, totals, training=False)[1], totals.targets)
