# @package _global_
# The SF-NorMuon paper's 772M run at 1× Chinchilla. Its 2× and 4× runs take 60,000 and 120,000 steps.
defaults:
  - gpt_125m_fineweb
  - override /model: gpt_772m

dataset:
  max_tokens: 16_000_000_000  # ours
train:
  steps: 30000
