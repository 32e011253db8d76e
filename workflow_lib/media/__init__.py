"""Encodes, decodes and checks images, numeric arrays and graphs. No code that a file holds is ever run.

Start with decoding.py, which picks the decoder for a modality. torch is imported only to read a `.pt` graph.
"""


class InvalidMediaError(ValueError):
    """An image, array or graph is invalid. The message is shown after the item's name, as in "is empty"."""
