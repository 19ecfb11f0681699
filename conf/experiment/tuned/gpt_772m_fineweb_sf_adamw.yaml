# @package _global_
optimizer:
  lr: 0.01
  betas: [0.95, 0.99]
  weight_decay: 0.05
