# Trains a small pretrained encoder on the bundled sample, which is synthetic and model-labelled.
# `shardline options` lists every setting, and config/examples/ has configs for real corpora.

datasets:
  sample:
    format: conll
    splits:
      train: config/sample/train.tsv
      validation: config/sample/validation.tsv
      test: config/sample/test.tsv

runs:
  tagger:
    model: {name: sentence-transformers/all-MiniLM-L6-v2}
    task: {kind: ner}
    data: {datasets: [sample]}
    batching: {global_batch_size: 16, cutoff_len: 256}
    training: {epochs: 2, learning_rate: 2e-4}
