# How Snakemake talks to SLURM. Your account and partitions go in cluster.yaml, beside this file.
executor: slurm
jobs: 100
local-cores: 2
latency-wait: 60
keep-going: true  # one run's failure leaves the others running
slurm-requeue: true  # a pre-empted training goes back to the queue, and resumes

# squeue works with and without an accounting database; sacct hangs without one.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10  # also the time between two polls
