# VGG16 and an LSTM on the reduced training data of VQA-Med 2019, after Sitara and Kavitha.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/vgg-lstm-vqa-med-2019-reduced.yaml --data_dir DATA
backbone: vgg-lstm
dataset: vqa-med-2019
improve: [reduce]
freeze_tower: true
dropout: 0.3
output_dir: outputs/vgg-lstm-vqa-med-2019-reduced
