# A shorter run of endoscopy.yaml that leaves one hospital out, so that benchmarks/outside.py can score on it.
#   accelerate launch recipes/multitask.py --config recipes/configs/endoscopy-without-cvc.yaml --data_dir data
dataset: [medvqa-gi-2023, kvasir-seg, medvqa-gi-2023-test]
views: [0, 1, 0]
vqg_weight: 0.1
rewording: 0.35
flip: true
bf16: true
tower_layers: 6
lora_rank: 16
learning_rate: 7e-4
weight_decay: 0.05
tower_steps: 800
mask_batch_size: 4
per_device_train_batch_size: 16
max_steps: 900
eval_steps: 900
mask_steps: 0
max_eval_images: 130
evaluate_test: false
save_fp16: true
output_dir: outputs/endoscopy-without-cvc
