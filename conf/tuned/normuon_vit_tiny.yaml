# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.008
momentum: 0.6
weight_decay: 0.05
