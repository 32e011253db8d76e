# Pretrains BERT on C4 text, with whole-word n-gram masking and sentence-order prediction.
# The data comes from LLaMA-Factory's demo files. Each file is under the terms of its original source.
#
#   snakemake --cores 2 --configfile config/examples/masked-lm.yaml

datasets:
  c4:
    format: jsonl
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/c4_demo.jsonl
        sha256: f51528081ef22279f2840c02c4cd7cdfc372138be0817c5b8714d200af692b78
    divide: "95,5"

runs:
  masked:
    model: {name: google/bert_uncased_L-2_H-128_A-2}
    task: {kind: masked_lm, sentence_order: true}
    data: {datasets: [c4]}
    batching: {global_batch_size: 16, cutoff_len: 128}
    training: {epochs: 1, learning_rate: 1e-4}
