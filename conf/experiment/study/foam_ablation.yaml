shows: FOAM with fixed damping, and with no refresh (the FOAM paper's figure 4).
figures: trade_off
timed: true

small:
  cost: about 18 minutes on two cores
  use: experiment=small_vision
  trials: 40
  arms:
    foam: {use: optimizer=foam, tune: {lr: 2, eps max_eps: 10}}
    foam_fixed_damping: {use: optimizer=foam_fixed_damping, tune: {lr: 2, eps: 10}}
    foam_no_refresh: {use: optimizer=foam_no_refresh, tune: {lr: 2, eps max_eps: 10}}
    shampoo: {use: optimizer=shampoo, tune: {lr: 2, eps: 10}}

# The seeds are ours.
paper:
  cost: 12 runs of ViT-S/16, 90 epochs of ImageNet each
  use: experiment=vit_s16_imagenet
  data_sizes: {classes: 1000, channels: 3}
  arms:
    foam: {use: optimizer=foam}
    foam_fixed_damping: {use: optimizer=foam_fixed_damping}
    foam_no_refresh: {use: optimizer=foam_no_refresh}
    shampoo: {use: optimizer=shampoo}

claims:
  - says: Adaptive damping saves decompositions
    paper: figure 4
    of: foam
    against: foam_fixed_damping
    metric: foam/refresh_rate
  - says: Adaptive damping saves time
    paper: figure 4
    of: foam
    against: foam_fixed_damping
    metric: time/train
    relative: true
  - says: Refreshes are needed
    paper: figure 4
    of: foam
    against: foam_no_refresh
