# Trains a projector and a small language model from random weights to name handwritten digits, on a frozen DINOv2.
#
#   python config/examples/make_media.py
#   snakemake --cores 2 --configfile config/examples/images.yaml

datasets:
  digits:
    format: images
    splits: {all: data/examples/digits}
    divide: {train: 9, test: 1}

runs:
  digits:
    model: {name: distilbert/distilgpt2, pretrained: false, overrides: {n_layer: 2, n_embd: 64, n_head: 4}}
    task:
      kind: multimodal
      image: {model: facebook/dinov2-small, size: 42, tokens: 9}
      frozen: [encoder]
      caption_prompt: Which digit is this?
      max_answer_len: 4
    data: {datasets: [digits]}
    batching: {global_batch_size: 16, cutoff_len: 64}
    training: {epochs: 2, learning_rate: 3e-3}
