"""Trains a model: the train loop, its engines, and the store that holds a training's inputs and results.

Start with loop.py, then trainer.py, which builds one rank's model and data. store.py describes what is on disk, and
engines/ holds DDP, FSDP2 and DeepSpeed. The `launch` package starts the processes that run the loop.

An attempt is one launch of a training's processes, and a trial is a short attempt that only measures them.
"""
