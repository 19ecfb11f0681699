# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.008
betas: [0.9, 0.95]
weight_decay: 0.04
