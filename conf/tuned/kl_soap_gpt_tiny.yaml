# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.004
betas:
- 0.95
- 0.98
weight_decay: 0.16
