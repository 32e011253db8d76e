"""Writes, reads and validates the two stored forms of a dataset: WebDataset shards, and the token cache.

For shards, start with `tars` and `manifest`; `validation` checks them, using `inspection`, `stats` and `checks`.
For the token cache, start with `cache`; `chunks` writes it, in the layout of `indexed`, and `cache_reader` reads it.
"""
