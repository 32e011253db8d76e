"""Turns conversations into tokens through a chat template, and generated text back into messages.

Start with `renderer.Renderer`. `templates` chooses and runs the Jinja template, `tool_calls` builds the template's
input, `turns` finds each reply's text, and `replies` parses what a model generated.
"""
