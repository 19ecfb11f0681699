# @package _global_
optimizer:
  lr: 0.018
  betas: [0.95, 0.99]
  weight_decay: 0.15
train:
  warmup_steps: 2000
