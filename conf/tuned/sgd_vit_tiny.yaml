# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.2
momentum: 0.9
weight_decay: 2.5e-05
