# @package _global_
# The FOAM paper's ViT-S/16 run: 90 epochs of 1,251 steps, 5% of them warm-up.
defaults:
  - override /optimizer: foam
  - override /model: vit_s16
  - override /dataset: imagenet

compile: true
dataset:
  val_size: null  # train on all of the training split, and validate on the official one
train:
  steps: 112590
  batch_size: 1024
  warmup_steps: 5630
  decay_gains: true
  clip: null  # ours
  micro_batch_size: 256  # ours
  eval_every: 1251  # ours
  checkpoint_every: 1251  # ours
