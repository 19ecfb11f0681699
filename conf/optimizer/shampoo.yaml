# Shampoo: FOAM's step with fixed damping, and a refresh at every check.
defaults:
  - shared/kronecker

_target_: optimizers.Shampoo
tolerance: null  # a number refreshes only when the off-diagonal share in the old basis exceeds it
