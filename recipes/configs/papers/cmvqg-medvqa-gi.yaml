# Category-based question generation on MEDVQA-GI 2023.
#   accelerate launch recipes/vqg.py --config recipes/configs/papers/cmvqg-medvqa-gi.yaml --data_dir DATA
backbone: cmvqg
dataset: medvqa-gi-2023
vqa_weight: 0
vqg_weight: 1
output_dir: outputs/cmvqg-medvqa-gi
