"""Metrics and significance tests, on plain Python values and NumPy arrays. Nothing here imports torch.

Start with scorecard.py, which defines the scores that every task stores, and resampling.py, which tests them.
entities.py, classification.py and rouge.py compute the metrics of the tasks.
"""
