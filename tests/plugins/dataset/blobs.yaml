# @package _global_
defaults:
  - override /model: convnet

dataset:
  _target_: parts.blobs
  workers: 0
