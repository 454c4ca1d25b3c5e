"""The built-in loss on PyTorch."""

from typing import Any

import keras
import torch

from keras_transformer.backend import Tensor
from keras_transformer.optimization.batch import Sums, WeightedBatch, add_nests


def train_step(model: Any, data: Any) -> dict[str, Tensor]:
    batch = WeightedBatch.of(data)
    all_tokens, parts = batch.weights.sum(), model._accumulation_steps
    stacked, totals = batch.split(parts), Sums(0.0, 0.0, 0.0)
    model.zero_grad()
    for index in range(parts):
        part = keras.tree.map_structure(lambda tensor, index=index: tensor[index], stacked)
        objective, sums = model._objective(part, all_tokens, training=True, shares=parts)
        model.optimizer.scale_loss(objective).backward()
        totals = add_nests(totals, Sums(*(total.detach() for total in sums)))
    variables = model.trainable_variables
    with torch.no_grad():
        model.optimizer.apply([variable.value.grad for variable in variables], variables)
    return model._record(totals) | totals.logs()


@torch.no_grad()
def test_step(model: Any, data: Any) -> dict[str, Tensor]:
    batch = WeightedBatch.of(data)
    _, sums = model._objective(batch, batch.weights.sum(), training=False)
    return model._record(sums) | sums.logs()
