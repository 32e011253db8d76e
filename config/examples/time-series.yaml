# Trains a small language model from random weights to say what a time series of one or two channels measures.
#
#   python config/examples/make_media.py
#   snakemake --cores 2 --configfile config/examples/time-series.yaml

datasets:
  windows:
    format: time_series
    splits: {train: data/examples/series/train.jsonl, test: data/examples/series/test.jsonl}

runs:
  series:
    model: {name: distilbert/distilgpt2, pretrained: false, overrides: {n_layer: 2, n_embd: 64, n_head: 4}}
    task: {kind: multimodal, series: {patch: 16}, max_answer_len: 8}
    data: {datasets: [windows]}
    batching: {global_batch_size: 16, cutoff_len: 64}
    training: {epochs: 4, learning_rate: 3e-3}
