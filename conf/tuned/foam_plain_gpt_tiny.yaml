# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.008
eps: ${if_relative:1e-4,1e-10}
max_eps: ${if_relative:3e-2,1e-08}
fallback_lr: 0.008
