"""Metrics. Nothing here needs torch."""
