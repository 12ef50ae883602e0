# VisualBERT over a detector's regions on MEDVQA-GI 2023, for the paper's 40 epochs.
# `medgen route` joins the vit, segformer and visualbert models into the paper's system.
#   accelerate launch recipes/vqa.py --config recipes/configs/papers/visualbert-medvqa-gi.yaml --data_dir DATA
backbone: visualbert
dataset: medvqa-gi-2023
num_train_epochs: 40
output_dir: outputs/visualbert-medvqa-gi
