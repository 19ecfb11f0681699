shows: Time against quality over tau and max_eps, beside Shampoo at several intervals (the FOAM paper's figure 1).
figures: grid
timed: true

# Each optimizer's rate is tuned at its default setting, with the paper's eps of 1e-9, and kept across its grid.
small:
  cost: about 18 minutes on two cores
  use: experiment=small_vision optimizer.eps=1e-9
  trials: 40
  arms:
    shampoo: {use: optimizer=shampoo, tune: {lr: 2}, sweep: &intervals "optimizer.check_every=20,50,100,200"}
    foam: {use: optimizer=foam, tune: {lr: 2}, sweep: &grid "optimizer.tau=0.25,0.5,0.75 optimizer.max_eps=1e-7,3e-7,5e-7"}

# Shampoo's intervals and the seeds are ours.
paper:
  cost: 39 runs of ViT-S/16, 90 epochs of ImageNet each
  use: experiment=vit_s16_imagenet
  data_sizes: {classes: 1000, channels: 3}
  arms:
    shampoo: {use: optimizer=shampoo, sweep: *intervals}
    foam: {use: optimizer=foam, sweep: *grid}

# The margin is ours.
claims:
  - says: FOAM stays within 0.02 of Shampoo's loss across tau and max_eps
    paper: figure 1
    of: foam
    against: shampoo; check_every=20
    margin: 0.02
  - says: It ends below Shampoo with an interval of 50
    paper: figure 1
    of: foam
    against: shampoo; check_every=50
  - says: It ends below Shampoo with an interval of 200
    paper: figure 1
    of: foam
    against: shampoo; check_every=200
