# @package _global_
optimizer:
  lr: 0.015
  betas: [0.95, 0.99]
  momentum: 0.9
  weight_decay: 0.25
  warmup_decay: true  # as the authors' code does
