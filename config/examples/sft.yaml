# Fine-tunes a chat model with LoRA, on a mixture of conversations and tool calls in three formats.
# The data comes from LLaMA-Factory's demo files. Each file is under the terms of its original source.
#
#   snakemake --cores 2 --configfile config/examples/sft.yaml

datasets:
  alpaca:
    format: alpaca
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/alpaca_en_demo.json
        sha256: bcc37c64db1a739a0789a1b81f251146fcf4459f903474bc9e3c21bbb5628318
    divide: "99,1"
    duplicates: drop
  typed:
    format: messages
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/v1_sft_demo.jsonl
        sha256: a69bf0e0cc728835b3923ea41d328b5a28f317cf20401202cfe550ded4d86642
  tools:
    format: sharegpt
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/glaive_toolcall_en_demo.json
        sha256: 8b84773e44e71881f32490080350734cad3069dc227eafd771ccfb80732f6437
    divide: "99,1"

groups:
  plain: [alpaca, typed]

runs:
  sft:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    task: {kind: sft}
    data: {datasets: {plain: 2, tools: 1}}
    batching: {global_batch_tokens: 1024, cutoff_len: 512}
    training: {max_steps: 10, learning_rate: 2e-4, lora: {rank: 8}}
