# PathVQA's method 2, He et al. 2020: compact bilinear pooling in 2,048 dimensions.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/mcb-path-vqa.yaml --data_dir DATA
backbone: mcb
dataset: path-vqa-full
output_dir: outputs/mcb-path-vqa
