# @package _global_
# The SF-NorMuon paper's longest ViT-B/16 run. Its shorter ones take 10,000 and 20,000 steps.
# tuned/ has the paper's values for each optimizer. The patch convolution gets the matrix rule, as it does there.
defaults:
  - override /model: vit_b16
  - override /dataset: imagenet

compile: true
model:
  dropout: 0.1
  zero_head: true
dataset:
  val_size: null  # train on all of the training split, and validate on the official one
  mean: [0.5]
  std: [0.5]
  crop: inception
  flip: true
  randaugment_ops: 0
  mixup: 0.0
  label_smoothing: 0.1
train:
  steps: 30000
  batch_size: 4096
  warmup_steps: 4000
  clip: 1.0  # ours
  decay_gains: false  # ours
  micro_batch_size: 128  # ours
  eval_every: 1000  # ours
  checkpoint_every: 1000  # ours
