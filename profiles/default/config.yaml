# Snakemake applies this folder by itself. Every stage can be redone after a kill, so do that unasked.
rerun-incomplete: true
