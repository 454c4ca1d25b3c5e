"""Ways to attend: the values of `attention_method`."""

from keras_transformer.layers.attention.method import AttentionMethod, Context

__all__ = ["AttentionMethod", "Context"]
