# @package _global_
# The SF-NorMuon paper's 125M run at 1× Chinchilla. Its 2×, 4× and 8× runs take 10,000, 20,000 and 40,000 steps.
# tuned/ has the paper's values for each optimizer.
defaults:
  - override /model: gpt_125m
  - override /dataset: fineweb

compile: true
train:
  steps: 5000
  batch_size: 512
  warmup_steps: 2000
  micro_batch_size: 16  # ours
  eval_every: 250  # ours
  checkpoint_every: 500  # ours
