# @package _global_
optimizer:
  lr: 0.004
train:
  warmup_steps: 2500
