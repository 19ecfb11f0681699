# @package _global_
# The language workload of the small studies: 115,000 parameters, and 1,024 bytes of the built-in corpus a step.
device: cpu
model:
  width: 64
dataset:
  context: 64
  val_tokens: 32768
train:
  steps: 2400
  warmup_steps: 100
  log_every: 50
  eval_every: 100
  checkpoint_every: 1000
wandb:
  mode: disabled
