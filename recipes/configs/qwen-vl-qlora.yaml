# Qwen2.5-VL 7B with QLoRA on SLAKE. NOT RUN: the family is tested on a tiny random model only, and these settings are untuned.
# It needs the qlora extra and a GPU with bfloat16.
#   accelerate launch recipes/vqa.py --config recipes/configs/qwen-vl-qlora.yaml --data_dir data
backbone: Qwen/Qwen2.5-VL-7B-Instruct
dataset: slake
image_size: 448
load_in_4bit: true
bf16: true
gradient_checkpointing: true
lora_rank: 16
learning_rate: 2e-4
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 5
output_dir: outputs/qwen-vl-slake
