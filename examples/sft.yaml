# From the repository's root: robust-trainer sft --config examples/sft.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/chat_train.jsonl
eval_file: examples/chat_eval.jsonl
output_dir: runs/demo

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: all-linear

max_steps: 30
per_device_train_batch_size: 2
learning_rate: 2.0e-3
warmup_steps: 2
max_length: 128
gradient_checkpointing: false

logging_steps: 5
eval_steps: 10
save_steps: 10
disable_tqdm: false
report_to: none
