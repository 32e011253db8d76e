"""Implements the `shardline` command.

Start with main.py, which lists the commands. Each other module has the commands of one topic. A command only parses
its options and prints its output, and leaves the work to other packages.
"""
