"""Holds what every other package shares: records, errors, digests, atomic files, settings classes and registries.

This package imports no other part of Shardline. Start with records.py for the data, layout.py for the files under
`results/`, and settings.py for the base classes of the config.
"""
