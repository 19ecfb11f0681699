shows: One SF-NorMuon run and one SF-AdamW run, against AdamW and NorMuon tuned and decayed for each of four horizons.
figures: anytime

small:
  cost: about 30 minutes on two cores with bfloat16
  use: experiment=small_language
  trials: 40
  arms:
    sf_normuon: {use: optimizer=sf_normuon, tune: &both {lr: 2, weight_decay: 4}}
    sf_adamw: {use: optimizer=sf_adamw, tune: *both}
    adamw: {use: optimizer=adamw, tune: *both, horizons: [300, 600, 1200, 2400]}
    normuon: {use: optimizer=normuon, tune: *both, horizons: [300, 600, 1200, 2400]}

# The paper's values, from the experiment, and its grids of learning rates. It gives no grid for NorMuon, so that
# search is ours, from the paper's values at 772M. The seeds and max_tokens are ours too.
paper:
  cost: about 80 runs of the 125M GPT, 1T tokens in all
  use: experiment=gpt_125m_fineweb train.steps=40000 dataset.max_tokens=22_000_000_000
  data_sizes: {vocab_size: 50257}
  trials: 40
  arms:
    sf_normuon: {use: optimizer=sf_normuon, tune: &grid {lr: [0.005, 0.008, 0.01, 0.012, 0.015]}}
    sf_adamw: {use: optimizer=sf_adamw, tune: *grid}
    adamw:
      use: optimizer=adamw
      tune: {lr: [0.002, 0.004, 0.006, 0.008, 0.01]}
      horizons: &horizons [5000, 10000, 20000, 40000]
    normuon: {use: optimizer=normuon optimizer.lr=0.004 optimizer.weight_decay=0.1, tune: {lr: 2}, horizons: *horizons}

# The margins are the paper's own largest gaps.
claims:
  - says: One SF-NorMuon run keeps up with AdamW tuned for each horizon
    paper: "−0.036, −0.002, 0.000, +0.012"
    of: sf_normuon
    against: adamw
    margin: 0.012
  - says: It stays close to NorMuon tuned for each horizon
    paper: "+0.026, +0.029, +0.031, +0.033"
    of: sf_normuon
    against: normuon
    margin: 0.033
  - says: It is ahead of NorMuon at every horizon
    paper: it is behind
    of: sf_normuon
    against: normuon
  - says: It beats SF-AdamW
    paper: "−0.081, −0.053, −0.035, −0.005"
    of: sf_normuon
    against: sf_adamw
  - says: SF-AdamW trails tuned AdamW
    paper: "−0.045, −0.051, −0.035, −0.017"
    of: adamw
    against: sf_adamw
