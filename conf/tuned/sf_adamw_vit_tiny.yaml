# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.002
betas: [0.9, 0.99]
weight_decay: 0.16
