"""The parts of keras_transformer that handle text, and need neither Keras nor TensorFlow."""

from keras_transformer_runtime.machine import tune_for_cpu

__all__ = ["tune_for_cpu"]
