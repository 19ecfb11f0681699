# wandb sweep scripts/wandb_sweep.yaml, then wandb agent ID. Each parameter is a key or a choice of python -m runner.
program: runner
method: bayes
run_cap: 30
metric:
  name: val/loss
  goal: minimize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.1
  optimizer.momentum:
    values: [0.6, 0.8, 0.9]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - optimizer=sf_normuon
  - ${args_no_hyphens}
