# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.016
momentum: 0.6
weight_decay: 0.2
