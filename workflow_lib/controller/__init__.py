"""Holds what the controlling `snakemake` process does around the rules, and the logic of `status`, `gc` and `submit`.

Start with pipeline.py, whose `Pipeline` is what the Snakefile calls. staleness.py decides which jobs rerun, and
snakemake_internals.py and slurm_executor.py have every use of Snakemake's undocumented parts.
"""
