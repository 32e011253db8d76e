"""Holds the engines, which decide how ranks share a model, its gradients and its optimizer.

Start with interface.py, which is all that the loop knows of an engine, and base.py, which defines the `parallel` block.
Each folder is one engine: its `__init__.py` has the settings and imports no torch, and its engine.py does the work.
"""
