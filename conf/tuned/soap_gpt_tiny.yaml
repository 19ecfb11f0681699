# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.008
betas: [0.95, 0.95]
weight_decay: 0.04
