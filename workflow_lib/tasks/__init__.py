"""One folder per task: its settings, encoding, model, loss, decoding and scoring."""
