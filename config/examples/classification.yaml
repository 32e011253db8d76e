# Classifies each sentence of the bundled sample by the type of its first entity.
# The sample is synthetic and model-labelled.
#
#   snakemake --cores 2 --configfile config/examples/classification.yaml

datasets:
  openings:
    format: csv
    splits: {all: config/sample/openings.csv}
    divide: "8,1,1"

runs:
  classifier:
    model: {name: sentence-transformers/all-MiniLM-L6-v2}
    task: {kind: classification}
    data: {datasets: [openings]}
    batching: {global_batch_size: 16, cutoff_len: 128}
    training: {epochs: 3, learning_rate: 1e-4}
    validation: {}
