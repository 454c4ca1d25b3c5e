"""The three models, and the embedding, stack and output head that they share."""
