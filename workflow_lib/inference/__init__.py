"""Runs a trained model: predictor.py on a prepared split, and text_predictor.py on new text."""
