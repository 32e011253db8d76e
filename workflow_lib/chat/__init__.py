"""Conversations to tokens through a chat template, and generated text back to messages."""
