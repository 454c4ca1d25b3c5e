"""The learning-rate schedule, the loss, the optimizer and the training step."""
