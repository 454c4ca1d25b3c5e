"""The parts of keras_transformer that handle text, and need neither Keras nor TensorFlow."""
