# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.016
momentum: 0.9
weight_decay: 0.1
