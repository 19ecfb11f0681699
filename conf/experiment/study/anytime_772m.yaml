shows: The comparison of anytime_cosine for the SF-NorMuon paper's 772M model, at three horizons.
figures: anytime

# The paper's values, from the experiment. The seeds and max_tokens are ours.
paper:
  cost: 24 runs of the 772M GPT, 1T tokens in all
  use: experiment=gpt_772m_fineweb train.steps=120000 dataset.max_tokens=63_000_000_000
  data_sizes: {vocab_size: 50257}
  arms:
    sf_normuon: {use: optimizer=sf_normuon}
    sf_adamw: {use: optimizer=sf_adamw}
    adamw: {use: optimizer=adamw, horizons: &horizons [30000, 60000, 120000]}
    normuon: {use: optimizer=normuon, horizons: *horizons}

# The margin is the paper's largest gap.
claims:
  - {says: One SF-NorMuon run beats AdamW at every horizon, paper: "−0.049, −0.039, −0.022", of: sf_normuon, against: adamw}
  - {says: It stays close to NorMuon, paper: "+0.025, +0.029, +0.036", of: sf_normuon, against: normuon, margin: 0.036}
  - {says: It beats SF-AdamW, paper: "−0.075, −0.051, −0.028", of: sf_normuon, against: sf_adamw}
  - {says: SF-AdamW trails AdamW, paper: "−0.026, −0.012, −0.006", of: adamw, against: sf_adamw}
