"""WebDataset shards and the token cache: write, index, read and validate."""
