# @package _global_
optimizer:
  lr: 0.004
  weight_decay: 0.1
