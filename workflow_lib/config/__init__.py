"""Defines the config's schema, and loads, validates and snapshots a config.

Start with schema.py for the settings, and loading.py for the way from YAML files to a `Config`. snapshot.py adds the
digests of all input files, which gives the form that jobs read.
"""
