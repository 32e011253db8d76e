"""Exports a tagger or a classifier to ONNX.

export.py writes the graph and `decoding.json`, and copies predict.py beside them, which runs the two without Shardline.
"""
