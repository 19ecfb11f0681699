shows: The RMS of SF-NorMuon's z at every step, against the level that its alignment with the update predicts.
figures: z_level

# The values are those that sf_decay and sf_ablation chose. Nothing is tuned, since no claim compares losses.
small:
  cost: about 7 minutes on two cores
  use: experiment=small_language train.log_every=1 diagnostics.every=5 train.eval_every=600
  arms:
    sf_normuon: {use: optimizer=sf_normuon optimizer.lr=0.064 optimizer.weight_decay=0.0125}
    no momentum: {use: optimizer=sf_normuon optimizer.lr=0.128 optimizer.weight_decay=0.05 optimizer.momentum=0}

# The paper's values. The length, the arm without momentum, the seeds and max_tokens are ours.
paper:
  cost: 6 runs of the 125M GPT, 126B tokens in all
  use: >-
    experiment=gpt_125m_fineweb train.steps=40000 dataset.max_tokens=22_000_000_000 train.log_every=1
    diagnostics.every=10
  data_sizes: {vocab_size: 50257}
  arms:
    sf_normuon: {use: optimizer=sf_normuon}
    no momentum: {use: optimizer=sf_normuon optimizer.momentum=0}

# The margin of a tenth, and the claims about the arm without momentum, are ours.
claims:
  - says: After the warm-up, the RMS of z changes by under 1% in every step
    paper: under 1%
    of: sf_normuon
    against: 0.01
    metric: sf/max_z_rms_change
  - says: The alignment is negative
    paper: small and negative
    of: sf_normuon
    against: 0.0
    metric: sf/steady_alignment
  - says: The RMS of z settles within a tenth of its predicted level
    paper: near that level
    of: sf_normuon
    against: 0.1
    metric: sf/z_rms_prediction_error
  - says: So it does without momentum
    of: no momentum
    against: 0.1
    metric: sf/z_rms_prediction_error
