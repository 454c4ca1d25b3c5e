"""The `keras-transformer` command: it parses and prints, and leaves the work to the library."""

from keras_transformer.cli.main import main

__all__ = ["main"]
