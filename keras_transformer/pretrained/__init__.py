"""Checkpoints of Hugging Face Transformers as our models: one short file a family."""
