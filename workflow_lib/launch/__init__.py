"""Starts the processes of an attempt at a training, and watches them.

Start with supervisor.py, which starts a node.py process on each machine. A node stages its machine's data, and starts
the rank.py processes through torchrun.py. watchdog.py decides when they have stalled.

An attempt is one launch of a training, and to stage data is to copy it to the machine's own disk.
"""
