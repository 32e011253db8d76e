# Trains a robot policy on synthetic episodes to reach for the block that the instruction names.
# The language model and the image encoder both start from random weights.
#
#   python config/examples/make_media.py
#   snakemake --cores 2 --configfile config/examples/robot.yaml

datasets:
  reaching:
    format: calvin
    splits: {train: data/examples/episodes, validation: data/examples/episodes}    # meta/info.json defines the splits

runs:
  policy:
    model:
      name: distilbert/distilgpt2
      pretrained: false
      overrides: {n_layer: 2, n_embd: 64, n_head: 4, embd_pdrop: 0, attn_pdrop: 0, resid_pdrop: 0}
    task:
      kind: vla
      image:
        model: microsoft/resnet-50
        pretrained: false
        overrides: {depths: [1], hidden_sizes: [32], embedding_size: 16, layer_type: basic}
        size: 32
        tokens: 16
    data: {datasets: [reaching]}
    batching: {global_batch_size: 16, cutoff_len: 64}
    training: {epochs: 6, learning_rate: 2e-3}
