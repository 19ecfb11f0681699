# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.002
betas: [0.8, 0.95]
beta3: 0.984
weight_decay: 0.1
