# FOAM in the form that the paper ran: with grafting, momentum and bias correction.
defaults:
  - shared/kronecker

_target_: optimizers.FOAM
damping: absolute  # in units of squared gradient; relative is in units of each factor's mean eigenvalue
max_eps: ${if_relative:3e-2,3e-7}  # a factor that needs more damping than this is refreshed
tau: 0.75  # the error that the damping aims at
refresh: true
