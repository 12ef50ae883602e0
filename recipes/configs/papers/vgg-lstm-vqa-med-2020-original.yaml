# VGG16 and an LSTM on the original training data of VQA-Med 2020, after Sitara and Kavitha.
# Not measured: it needs the challenge's images, which its organisers hand out on registration.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/vgg-lstm-vqa-med-2020-original.yaml --data_dir DATA
backbone: vgg-lstm
dataset: vqa-med-2020
freeze_tower: true
dropout: 0.3
output_dir: outputs/vgg-lstm-vqa-med-2020-original
