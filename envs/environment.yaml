# From the repository's root: conda env create --file envs/environment.yaml
name: shardline
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - ..
