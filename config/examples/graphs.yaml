# Trains a small language model from random weights to describe molecules given as SMILES. This example needs RDKit.
#
#   python config/examples/make_media.py
#   snakemake --cores 2 --configfile config/examples/graphs.yaml

datasets:
  molecules:
    format: graph
    splits: {all: data/examples/molecules.csv}
    divide: {train: 9, test: 1}

runs:
  molecules:
    model: {name: distilbert/distilgpt2, pretrained: false, overrides: {n_layer: 2, n_embd: 64, n_head: 4, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}}
    task: {kind: multimodal, graph: {width: 64, max_tokens: 4}, max_answer_len: 10}
    data: {datasets: [molecules]}
    batching: {global_batch_size: 16, cutoff_len: 128}
    training: {epochs: 3, learning_rate: 2e-3, head_learning_rate: 2e-4}
