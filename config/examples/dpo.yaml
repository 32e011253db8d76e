# Runs DPO on preference pairs in two formats. To start from another run's model, put that run's name in `model.name`.
# The data comes from LLaMA-Factory's demo files. Each file is under the terms of its original source.
#
#   snakemake --cores 2 --configfile config/examples/dpo.yaml

datasets:
  pairs:
    format: sharegpt
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/dpo_en_demo.json
        sha256: 9ac01d2cd81b7cec3afbb17a7d7cb84b9bfb5fd1b85e55a36d03cfa5f3eb3c77
    divide: "97,3"
  typed:
    format: messages
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/v1_dpo_demo.jsonl
        sha256: ff734cc0fd75d01b4b6d143573403719f3a1f13d295ea42ef19ae8b86740285c

runs:
  dpo:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    task: {kind: dpo, beta: 0.1}
    data: {datasets: [pairs, typed]}
    batching: {global_batch_size: 2, cutoff_len: 256}
    training: {max_steps: 10, learning_rate: 5e-6}
