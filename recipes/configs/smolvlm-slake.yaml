# SmolVLM on SLAKE, on a CPU.
#   accelerate launch recipes/vqa.py --config recipes/configs/smolvlm-slake.yaml --data_dir data
backbone: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: slake
made_questions: 0
prompts_per_image: 12
max_steps: 480
eval_steps: 480
max_eval_images: 16
evaluate_test: false
output_dir: outputs/smolvlm-slake
card_note: The images were shrunk to a long side of 224 to 448 pixels and saved again as JPEG before training and scoring.
