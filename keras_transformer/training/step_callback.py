"""The base of callbacks that act by step, not by epoch."""

from typing import Any

import keras

from keras_transformer.errors import check_at_least

Logs = dict[str, Any]


class StepCallback(keras.callbacks.Callback):
    """Counts batches in `step`, from the optimizer's count unless `step` is set beforehand."""

    def __init__(self, every: int | None) -> None:
        super().__init__()
        check_at_least(1, every=every)
        self.every = every
        self.step: int | None = None
        self._stride = 1

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._stride = self.model.steps_per_execution
        if self.step is None:
            self.step = int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        previous = self.step or 0
        self.step = previous + self._stride
        self._after_step(self.step, {} if logs is None else logs)
        if self.every and self.step // self.every > previous // self.every:
            self._act(self.step, {} if logs is None else logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self.every:
            self._act(self.step or 0, {} if logs is None else logs)

    def _after_step(self, step: int, logs: Logs) -> None:
        """Runs after every step."""

    def _act(self, step: int, logs: Logs) -> None:
        """Runs each `every` steps or, if that is None, at the end of each epoch."""
