# What the Snakemake workflow catalog shows on how to run this workflow.
usage:
  mandatory-flags:
    desc: >-
      Install Shardline first, as the README says: its rules run the Python that runs Snakemake. Then give `--cores N`
      on one machine, or `--profile slurm` on a cluster.
    flags: --cores 2
  software-stack-deployment:
    conda: true
    singularity: false
    singularity+conda: false
  report: true
