# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.1
momentum: 0.9
weight_decay: 0.0004
