# PathVQA's method 1, He et al. 2020: bilinear attention over a detector's regions.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/ban-path-vqa.yaml --data_dir DATA
backbone: ban
tower: facebook/detr-resnet-50
dataset: path-vqa-full
dropout: 0.2
output_dir: outputs/ban-path-vqa
