# @package _global_
# At 40,000 steps the paper has an lr of 0.004.
optimizer:
  lr: 0.008
train:
  warmup_steps: 2500
