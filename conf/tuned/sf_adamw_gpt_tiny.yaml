# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.004
betas: [0.9, 0.99]
weight_decay: 0.64
