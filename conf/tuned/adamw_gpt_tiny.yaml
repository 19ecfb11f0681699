# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.004
betas: [0.8, 0.95]
weight_decay: 0.1
