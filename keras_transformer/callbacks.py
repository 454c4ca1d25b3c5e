"""Callbacks for a `fit` of your own. They count in steps, and only the chief worker writes."""

from keras_transformer.training.checkpoints import Checkpoints
from keras_transformer.training.monitors import AttentionImages, Bleu, TensorBoard

__all__ = ["AttentionImages", "Bleu", "Checkpoints", "TensorBoard"]
