# FOAM's bare equations. Without grafting, lr has another scale, and eps and max_eps need tuning for each workload.
defaults:
  - foam

lr: 0.01
fallback_lr: 3e-3
betas: [0.0, 0.995]
weight_decay: 0.0
eps: ${if_relative:1e-4,1e-6}
max_eps: ${if_relative:3e-2,1e-4}
check_every: 1
root: 4
grafting: false
bias_correction: false
