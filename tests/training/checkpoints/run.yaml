dataset: rows.csv
init_from: start
segmentation_weight: 1
out_of_scope: 0
rewording: 0
max_steps: 12
