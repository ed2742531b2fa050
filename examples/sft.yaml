# From the repository's root: robust-trainer sft --config examples/sft.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo

datasets:
  - path: examples/chat_train.jsonl
  - path: examples/alpaca_train.jsonl
eval_fraction: 0.15
assistant_only_loss: true
sample_prompts:
  - What is the capital of Egypt?
  - "Shout this word.\n\nwindow"

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: all-linear

max_steps: 30
per_device_train_batch_size: 3
learning_rate: 2.0e-3
warmup_steps: 2
max_length: 128
gradient_checkpointing: false

logging_steps: 5
eval_steps: 10
save_steps: 10
disable_tqdm: false
report_to: none
