# @package optimizer
# Tuned on fashion_mnist: see results/tuning/vit_tiny.csv.
lr: 0.016
momentum: 0.0
eps: ${if_relative:0.0001,1e-9}
max_eps: ${if_relative:0.03,3e-7}
weight_decay: 0.2
