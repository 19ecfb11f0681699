# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.004
momentum: 0.9
weight_decay: 0.8
