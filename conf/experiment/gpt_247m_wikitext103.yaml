# @package _global_
# The FOAM paper's language run: 30 epochs of WikiText-103 in batches of 512, 5% of them warm-up.
# Its GPT-2's shape is not given. The architecture and this shape, of 247,357,440 parameters, are ours.
defaults:
  - override /optimizer: foam
  - override /dataset: wikitext103

compile: true
model:
  width: 960  # ours
  layers: 18  # ours
  heads: 15  # ours
dataset:
  context: 1024  # ours
train:
  steps: 6750  # ours: it takes an epoch to be 118M tokens
  batch_size: 512
  warmup_steps: 338
  decay_gains: true
  clip: null  # ours
  micro_batch_size: 16  # ours
  eval_every: 225  # ours
  checkpoint_every: 225  # ours
