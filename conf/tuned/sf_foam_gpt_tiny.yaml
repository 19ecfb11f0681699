# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.008
momentum: 0.5
eps: ${if_relative:0.0001,1e-09}
max_eps: ${if_relative:0.03,3e-07}
weight_decay: 0.2
