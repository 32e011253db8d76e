"""Between bytes and images, arrays or graphs. Nothing here imports torch, or runs what a file holds."""


class InvalidMediaError(ValueError):
    """The message goes after what the medium is called, and says what is wrong with it."""
