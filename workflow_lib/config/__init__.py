"""The whole config: its schema, loading and checks."""
