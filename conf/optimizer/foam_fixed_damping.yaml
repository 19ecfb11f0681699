# FOAM's ablation: the damping cannot rise, so a factor is refreshed whenever its proxy exceeds tau.
defaults:
  - foam

max_eps: ${.eps}
