"""Where raw data comes from: files, URLs and the Hugging Face hub, and how their bytes become lines of text.

Start with settings.py for what a config may name, and text.py for reading.
"""
