# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.008
eps: 1e-09
betas: [0.95, 0.995]
