"""Shardline. The public Python interface is `workflow_lib.api`."""
