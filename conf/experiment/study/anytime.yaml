shows: The schedule-free methods against the strongest ways to get a model at each of four horizons, and their costs.
figures: horizons

small:
  cost: about 125 minutes on two cores
  use: experiment=small_language train.warmup_steps=30
  trials: 40
  # NorMuon's momentum and AMUSE's start from SF-NorMuon's. The average's decay is searched in place of the weight
  # decay, so that this entry has no more keys than the others.
  tune: &average {momentum: 2, train.ema: 2}
  entries: &all
    sf_normuon: optimizer=sf_normuon
    sf_foam: optimizer=sf_foam
    amuse: optimizer=amuse optimizer.momentum=0.8
    sf_adamw: optimizer=sf_adamw
    normuon, moving average: >-
      optimizer=normuon optimizer.momentum=0.8 optimizer.weight_decay=0.05 schedule=constant train.ema=0.98
    normuon, wsd: optimizer=normuon optimizer.momentum=0.8 schedule=wsd
    normuon, linear: optimizer=normuon optimizer.momentum=0.8 schedule=linear
    normuon, cosine: optimizer=normuon optimizer.momentum=0.8 schedule=cosine
    adamw, wsd: optimizer=adamw schedule=wsd
    adamw, cosine: optimizer=adamw schedule=cosine
  parts:
    language: {horizons: [75, 150, 300, 600]}

# The SF-NorMuon paper's model, data and horizons. The rest is ours.
paper:
  cost: about 750 runs of the 125M GPT, of up to 21B tokens each
  use: experiment=gpt_125m_fineweb dataset.max_tokens=22_000_000_000
  data_sizes: {vocab_size: 50257}
  tune: *average
  entries: *all
  parts:
    language: {horizons: [5000, 10000, 20000, 40000]}

# The margins are the SF-NorMuon paper's largest gaps, to AdamW and to NorMuon.
claims:
  - says: One SF-NorMuon run keeps up with AdamW tuned for each horizon
    paper: "−0.036, −0.002, 0.000, +0.012"
    of: sf_normuon
    against: adamw, cosine
    part: language
    margin: 0.012
  - says: It stays close to NorMuon tuned for each horizon
    paper: "+0.026, +0.029, +0.031, +0.033"
    of: sf_normuon
    against: normuon, cosine
    part: language
    margin: 0.033
  - {says: It is ahead of NorMuon at every horizon, paper: it is behind, of: sf_normuon, against: "normuon, cosine", part: language}
  - {says: It beats SF-AdamW, paper: "−0.081, −0.053, −0.035, −0.005", of: sf_normuon, against: sf_adamw, part: language}
  - {says: SF-AdamW trails tuned AdamW, paper: "−0.045, −0.051, −0.035, −0.017", of: "adamw, cosine", against: sf_adamw, part: language}
  - {says: SF-NorMuon beats AdamW under WSD, of: sf_normuon, against: "adamw, wsd", part: language}
  - {says: It stays close to NorMuon under WSD, of: sf_normuon, against: "normuon, wsd", part: language, margin: 0.033}
  - says: It stays close to NorMuon under linear decay
    of: sf_normuon
    against: normuon, linear
    part: language
    margin: 0.033
  - {says: It beats NorMuon with a moving average, of: sf_normuon, against: "normuon, moving average", part: language}
  - {says: It beats AMUSE, of: sf_normuon, against: amuse, part: language}
  - {says: SF-FOAM stays close to it, of: sf_foam, against: sf_normuon, part: language, margin: 0.033}
