parallel:
  fully_shard_parallel_size: 4
  tensor_parallel_size: 1
  ulysses_parallel_size: 2
  fsdp_plan:
    apply_modules: ["model.layers.{*}", lm_head]
    param_dtype: bf16
    reduce_dtype: fp32
    num_to_forward_prefetch: 1
model:
  model_id: lab_chat
  model_name_or_path: &weights ./ckpt/lab-chat
  freeze: [model.embed_tokens]
data:
  dataset_param:
    dataset_type: lab_dialogues
    preprocess_parameters:
      model_name_or_path: *weights
    basic_parameters:
      dataset: dialogues.json
      cutoff_len: 128
    lab_chat_extra:
      turn_limit: 6
  dataloader_param:
    dataloader_mode: sampler
    sampler_type: BaseRandomBatchSampler
    shuffle: true
    drop_last: true
    pin_memory: true
    collate_param: {model_name: lab_chat}
training:
  lr: 1.0e-5
  lr_warmup_ratio: 0.05
  micro_batch_size: 2
  gradient_accumulation_steps: 3
  train_iters: 50
  clip_grad: 0.0
  plugin: [plugins/models/lab_chat, plugins/data/lab_dialogues]
features:
  recompute: true
  recompute_plan:
    apply_modules: ["model.layers.{0-0}"]
