"""One reader per raw format, each in a folder of its own."""
