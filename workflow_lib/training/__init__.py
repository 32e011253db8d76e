"""Training: the store, the processes of an attempt, the loop and its engines.

An attempt is three kinds of process: one `supervisor`, which starts a `node` on each machine, which
stages that machine's data and starts each `rank`.
"""
