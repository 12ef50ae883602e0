# PathVQA's method 3, He et al. 2020: stacked attention. Its ResNet variant is --tower timm/resnet50.a1_in1k.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/san-path-vqa.yaml --data_dir DATA
backbone: san
dataset: path-vqa-full
output_dir: outputs/san-path-vqa
