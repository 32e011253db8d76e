"""The checks of `shardline check`, which a config passes before any GPU is requested.

Start with run_checks.py, which runs them all, and report.py, which holds their results. model.py builds each run's
model on the meta device, and modules.py, memory.py and packing.py check the run's settings against that model.
memory.py takes its figures from memory_needs.py, which has rehearsal.py run a step on fake tensors.
"""
