"""Pretrained models: fetching, loading and packing. Tasks put their heads on these."""
