"""Readers that turn a dataset's raw files into records, with one sub-package for each family of formats.

Start with base.py for the settings and the reader interface that every format implements, then split_reader.py, which
drives the readers. Each sub-package registers its settings classes in `FORMATS` and imports its reader on first use.
"""
