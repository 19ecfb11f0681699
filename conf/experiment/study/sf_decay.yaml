shows: Weight decay at z, at y and none, and the RMS of z under each.
figures: decay

small:
  cost: about 40 minutes on two cores without bfloat16
  use: experiment=small_language
  trials: 40
  arms:
    sf_normuon: {use: optimizer=sf_normuon optimizer.decay_at=z, tune: &both {lr: 2, weight_decay: 4}}
    sf_normuon, decay at y: {use: optimizer=sf_normuon optimizer.decay_at=y, tune: *both}
    sf_normuon, no decay: {use: optimizer=sf_normuon optimizer.weight_decay=0, tune: {lr: 1.41421356237}}
    sf_adamw: {use: optimizer=sf_adamw optimizer.decay_at=y, tune: *both}
    sf_adamw, decay at z: {use: optimizer=sf_adamw optimizer.decay_at=z, tune: *both}
    sf_adamw, no decay: {use: optimizer=sf_adamw optimizer.weight_decay=0, tune: {lr: 1.41421356237}}

# The paper's values, at 48× Chinchilla. That is its length for SF-AdamW; it stops SF-NorMuon halfway. The seeds are ours,
# and so is reading all of FineWeb's sample, which is less than a run's 126B tokens.
paper:
  cost: 18 runs of the 125M GPT, 2.3T tokens in all
  use: experiment=gpt_125m_fineweb train.steps=240000 dataset.max_tokens=null
  data_sizes: {vocab_size: 50257}
  arms:
    sf_normuon: {use: optimizer=sf_normuon optimizer.decay_at=z}
    sf_normuon, decay at y: {use: optimizer=sf_normuon optimizer.decay_at=y}
    sf_normuon, no decay: {use: optimizer=sf_normuon optimizer.weight_decay=0}
    sf_adamw: {use: optimizer=sf_adamw optimizer.decay_at=y}
    sf_adamw, decay at z: {use: optimizer=sf_adamw optimizer.decay_at=z}
    sf_adamw, no decay: {use: optimizer=sf_adamw optimizer.weight_decay=0}

# The margins are ours. Diverging is taken as ending 0.5 higher.
claims:
  - says: With no decay, SF-NorMuon diverges
    paper: in long runs
    of: sf_normuon
    against: "sf_normuon, no decay"
    margin: -0.5
  - says: With no decay, SF-AdamW diverges
    paper: in long runs
    of: sf_adamw
    against: "sf_adamw, no decay"
    margin: -0.5
  - says: With decay at y, SF-AdamW becomes unstable
    paper: after about 30B tokens
    of: "sf_adamw, decay at z"
    against: sf_adamw
    margin: -0.5
  - says: For SF-NorMuon, decay at z beats decay at y
    paper: it is best
    of: sf_normuon
    against: "sf_normuon, decay at y"
  - says: For SF-NorMuon, decay at z beats no decay
    paper: it is best
    of: sf_normuon
    against: "sf_normuon, no decay"
