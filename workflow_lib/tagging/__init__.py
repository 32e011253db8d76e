"""Sequence-labelling tag schemes, such as BIO and BIOES, and the conversion between tags and entity spans.

Start with schemes.py and spans.py. transitions.py gives the constraints for Viterbi decoding, and batch_decoder.py
reads many sequences at once.
"""
