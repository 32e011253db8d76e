"""Reads a launch script as bash would, but runs nothing and looks at neither the disk nor the environment."""
