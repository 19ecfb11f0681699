# FOAM's ablation: the damping adapts up to max_eps, and no factor is refreshed after its first check.
defaults:
  - foam

refresh: false
