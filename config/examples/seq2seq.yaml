# Trains a text-to-text model on Alpaca's instructions. For LCSTS summaries the prompt would be 'summarize: {text}'.
# The data comes from LLaMA-Factory's demo files. Each file is under the terms of its original source.
#
#   snakemake --cores 2 --configfile config/examples/seq2seq.yaml

datasets:
  alpaca:
    format: json
    splits:
      train:
        url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/alpaca_en_demo.json
        sha256: bcc37c64db1a739a0789a1b81f251146fcf4459f903474bc9e3c21bbb5628318
    holds: examples    # these fields would otherwise be read as conversations
    divide: "95,5"

runs:
  answer:
    model: {name: google/flan-t5-small}
    task: {kind: seq2seq, prompt: "{instruction} {input}", max_target_len: 64}
    data: {datasets: [alpaca]}
    batching: {global_batch_size: 8, cutoff_len: 128}
    training: {max_steps: 20, learning_rate: 3e-4}
