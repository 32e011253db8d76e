"""The code behind `shardline audit` and `shardline diff`: what a checkpoint was made from, and whether that changed.

Start with checkpoint.py, which finds the checkpoint that the other modules take. verify.py hashes its files again,
samples.py says which records each step used, diff.py compares two checkpoints, and reproduce.py, model_card.py and
ro_crate.py export one.
"""
