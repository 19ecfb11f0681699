# @package _global_
optimizer:
  lr: 0.003
  betas: [0.9, 0.99]
  weight_decay: 0.3
