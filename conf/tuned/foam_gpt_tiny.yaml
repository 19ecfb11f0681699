# @package optimizer
# Tuned on stdlib: see results/tuning/gpt_tiny.csv.
lr: 0.004
eps: ${if_relative:1e-4,1e-08}
max_eps: ${if_relative:3e-2,3e-06}
betas: [0.8, 0.995]
