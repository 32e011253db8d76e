"""Decides which samples make up every optimizer step, and loads each rank's share of those steps.

Start with `plan`, which fixes a run's data order whatever the number of ranks, using `mixing` and `order`. `placement`
splits a step among the ranks, and `generator` loads it. `lengths`, `diagnostics` and `disk` serve the `analyze` stage,
and `web_dataset` offers the same loader for any WebDataset shards, without a config.
"""
