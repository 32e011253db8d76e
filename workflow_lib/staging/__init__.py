"""Copies of the training data on each node's own disk."""
