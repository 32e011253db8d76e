"""Staging: copying the tokenized training data from the shared filesystem to each node's own disk.

Start with node.py, which stages one node's share. blocks.py defines the blocks that are copied and reads samples from
them, and cache.py keeps the copies, so that later jobs on the node reuse them.
"""
