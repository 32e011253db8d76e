"""Tag schemes, and the way from tags to spans and back."""
