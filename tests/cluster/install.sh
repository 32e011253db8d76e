#!/bin/sh
# Installs Debian's SLURM, munge and the accounting database, where they are missing. Needs root.
set -eu
PATH="$PATH:/usr/sbin"
for program in slurmctld slurmd slurmdbd sbatch munged mariadbd my_print_defaults ip; do
    if ! command -v "$program" > /dev/null; then
        apt-get update --quiet=2
        DEBIAN_FRONTEND=noninteractive exec apt-get install --quiet=2 --no-install-recommends \
            slurmctld slurmd slurmdbd slurm-client munge mariadb-server-core mariadb-client-core iproute2 > /dev/null
    fi
done
