model: some-lab/chat-8b
train_dataset: pairs.jsonl
peft_config:
  name: lora
  r: 4
  target_modules: all
pref_beta: 0.2
dist_config:
  name: fsdp2
micro_batch_size: 2
global_batch_size: 8
cutoff_len: 128
max_steps: 10
