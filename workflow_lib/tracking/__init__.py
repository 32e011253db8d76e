"""Sends each run's config, curves and scores to Weights & Biases or MLflow, from the files that its training writes.

No training process imports a tracker's client, so compute nodes need no network, and a tracker cannot stop a training.
sync.py reads the files, clients.py talks to the trackers, and follower.py does both beside a running workflow.
"""
