# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.001
betas:
- 0.8
- 0.999
weight_decay: 0.1
