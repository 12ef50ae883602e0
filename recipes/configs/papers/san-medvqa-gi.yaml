# Stacked attention over fixed VGG16 features on MEDVQA-GI 2023. 448 pixels give the paper's 14 x 14 grid.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/san-medvqa-gi.yaml --data_dir DATA
backbone: san
dataset: medvqa-gi-2023
image_size: 448
freeze_tower: true
output_dir: outputs/san-medvqa-gi
