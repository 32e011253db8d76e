# Pretrains T5 on C4 text, with span corruption.
# The data comes from LLaMA-Factory's demo files. Each file is under the terms of its original source.
#
#   snakemake --cores 2 --configfile config/examples/span-corruption.yaml

datasets:
  c4:
    format: jsonl
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/c4_demo.jsonl
        sha256: f51528081ef22279f2840c02c4cd7cdfc372138be0817c5b8714d200af692b78
    divide: "95,5"

runs:
  denoise:
    model: {name: google-t5/t5-small}
    task: {kind: span_corruption}
    data: {datasets: [c4]}
    batching: {global_batch_size: 8, cutoff_len: 128}
    training: {max_steps: 20, learning_rate: 3e-4}
