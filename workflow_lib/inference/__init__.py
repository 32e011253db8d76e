"""Runs a trained model.

Start with predictor.py, which predicts a tokenized split. text_predictor.py builds on it to answer new text.
"""
