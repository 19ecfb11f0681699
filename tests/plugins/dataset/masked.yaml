# @package _global_
defaults:
  - override /model: mlp

dataset:
  _target_: own_tasks.masked
