shows: FOAM, Shampoo, the residual rule, SOAP and AdamW on a ViT (the FOAM paper's table, and figures 2, 3 and 5).
figures: methods
timed: true

small:
  cost: about 50 minutes on two cores
  use: experiment=small_vision
  trials: 40
  arms:
    foam: {use: optimizer=foam, tune: {lr: 2, eps max_eps: 10}}
    shampoo: {use: optimizer=shampoo, tune: {lr: 2, eps: 10}}
    shampoo_residual: {use: optimizer=shampoo_residual, tune: {lr: 2, eps: 10}}
    soap: {use: optimizer=soap, tune: {lr: 2, weight_decay: 4}}
    adamw: {use: optimizer=adamw, tune: {lr: 2, weight_decay: 4}}

# The paper gives every optimizer the rate that it tuned on Shampoo. The residual rule's tolerance, SOAP's interval and
# routing, and the seeds are ours.
paper:
  cost: 15 runs of ViT-S/16, 90 epochs of ImageNet each
  use: experiment=vit_s16_imagenet optimizer.lr=2e-3 optimizer.betas=[0.95,0.995] optimizer.weight_decay=4.2e-4
  data_sizes: {classes: 1000, channels: 3}
  arms:
    foam: {use: optimizer=foam}
    shampoo: {use: optimizer=shampoo}
    shampoo_residual: {use: optimizer=shampoo_residual}
    soap: {use: optimizer=soap optimizer.check_every=20 optimizer.routing=all}
    adamw: {use: optimizer=adamw}

# The margins are ours.
claims:
  - says: FOAM is as accurate as Shampoo, to within half a point
    paper: "75.72% and 75.13%"
    of: shampoo
    against: foam
    metric: test/accuracy
    margin: 0.005
  - says: It is more accurate than the residual rule
    paper: "73.56%"
    of: shampoo_residual
    against: foam
    metric: test/accuracy
  - says: It is more accurate than SOAP
    paper: "75.1%"
    of: soap
    against: foam
    metric: test/accuracy
  - says: It is more accurate than AdamW
    paper: "72.39%"
    of: adamw
    against: foam
    metric: test/accuracy
  - says: It takes less time than Shampoo
    paper: "−8%"
    of: foam
    against: shampoo
    metric: time/train
    relative: true
  - says: It takes less time in the optimizer than Shampoo
    paper: not given
    of: foam
    against: shampoo
    metric: time/optimizer
    relative: true
  - says: It takes under 5% more time than AdamW
    paper: "+3%"
    of: foam
    against: adamw
    metric: time/train
    relative: true
    margin: 0.05
  - says: It needs fewer decompositions than Shampoo
    paper: "about 10% left and 5% right"
    of: foam
    against: shampoo
    metric: foam/refresh_rate
  - says: It needs under a tenth of them
    paper: "about 10% left and 5% right"
    of: foam
    against: 0.1
    metric: foam/refresh_rate
