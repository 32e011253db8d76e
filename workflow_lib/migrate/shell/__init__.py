"""Interprets a bash launch script statically: nothing is run, and neither the disk nor the environment is read.

Start at `script.parse_script`, which follows the statements. `expansion` turns each word into arguments.
"""
