# VGG16 and an LSTM on the augmented-reduced training data of VQA-Med 2019, after Sitara and Kavitha.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/vgg-lstm-vqa-med-2019-augmented-reduced.yaml --data_dir DATA
backbone: vgg-lstm
dataset: vqa-med-2019
improve: [augment, reduce]
augment_from: [vqa-rad, slake]
freeze_tower: true
dropout: 0.3
output_dir: outputs/vgg-lstm-vqa-med-2019-augmented-reduced
