"""The plan of a run, and the loader that executes it."""
