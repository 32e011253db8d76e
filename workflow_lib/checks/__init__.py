"""The gates that a config passes before any GPU is asked for."""
