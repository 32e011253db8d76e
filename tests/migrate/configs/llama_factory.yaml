### model
model_name_or_path: some-lab/chat-8b
trust_remote_code: true

### method
stage: sft
do_train: true
lora_target: q_proj,v_proj

### dataset
dataset: recipes,dialogues
template: chatml
cutoff_len: 128
max_samples: 1000
overwrite_cache: true
val_size: 0.25

### output
output_dir: saves/chat
logging_steps: 10
plot_loss: true

### train
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 1.0e-2
num_train_epochs: 2.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
neftune_noise_alpha: 5
