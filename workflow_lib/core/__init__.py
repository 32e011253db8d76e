"""What every layer shares: records, errors, digests, atomic files, settings and the registry."""
