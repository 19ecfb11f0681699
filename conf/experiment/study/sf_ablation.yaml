shows: SF-NorMuon without its momentum, and without its row normalisation.
figures: ablation

small:
  cost: about 12 minutes on two cores with bfloat16
  use: experiment=small_language
  trials: 40
  arms:
    sf_normuon: {use: optimizer=sf_normuon, tune: &both {lr: 2, weight_decay: 4}}
    no momentum: {use: optimizer=sf_normuon optimizer.momentum=0, tune: *both}
    no row normalisation: {use: optimizer=sf_normuon optimizer.row_norm=false, tune: *both}

# The paper's values, at 8× Chinchilla. Keeping them for the ablations is ours, as are the seeds and max_tokens.
paper:
  cost: 9 runs of the 125M GPT, 189B tokens in all
  use: experiment=gpt_125m_fineweb train.steps=40000 dataset.max_tokens=22_000_000_000
  data_sizes: {vocab_size: 50257}
  arms:
    sf_normuon: {use: optimizer=sf_normuon}
    no momentum: {use: optimizer=sf_normuon optimizer.momentum=0}
    no row normalisation: {use: optimizer=sf_normuon optimizer.row_norm=false}

claims:
  - says: Momentum helps
    paper: "−0.14"
    of: sf_normuon
    against: no momentum
  - says: Row normalisation helps
    paper: "−0.006"
    of: sf_normuon
    against: no row normalisation
