"""What the controlling `snakemake` process does around the rules."""
