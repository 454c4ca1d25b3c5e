"""Adapting an encoder to a text, by guessing hidden tokens."""
