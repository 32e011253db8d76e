"""Shardline turns raw files into a trained, scored and auditable model.

The public Python interface is `workflow_lib.api`. To follow the workflow, start with the Snakefile and rules/.
"""
