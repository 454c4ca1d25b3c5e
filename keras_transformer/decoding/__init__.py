"""Greedy search, sampling and beam search, as functions of a step callback."""
