"""The demo, and the entry of the command, which lives in the runtime to start quickly."""

from keras_transformer_runtime.command.main import main

__all__ = ["main"]
