# @package _global_
# The vision workload of the small studies: vit_tiny for 1.1 epochs of Fashion-MNIST, 5% of them warm-up.
defaults:
  - override /dataset: fashion_mnist

device: cpu
train:
  steps: 1000
  warmup_steps: 50
  log_every: 20
  eval_every: 100
  checkpoint_every: 1000
wandb:
  mode: disabled
