# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.008
betas:
- 0.975
- 0.98
weight_decay: 0.16
