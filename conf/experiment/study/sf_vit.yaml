shows: SF-NorMuon and SF-AdamW on a ViT, against AdamW tuned and decayed for each of three horizons.
figures: horizons

small:
  cost: about 45 minutes on two cores
  use: train.warmup_steps=80
  trials: 40
  entries:
    adamw: optimizer=adamw schedule=cosine
    sf_adamw: optimizer=sf_adamw
    sf_normuon: optimizer=sf_normuon
  parts:
    vision: {use: experiment=small_vision, horizons: [200, 400, 600]}

# The paper's recipe and values. A cold start sets tuned=none, so the entries repeat them, and no key is left to
# search. The seeds are ours.
paper:
  cost: 25 runs of ViT-B/16, of up to 96 epochs of ImageNet each
  use: experiment=vit_b16_imagenet
  data_sizes: {classes: 1000, channels: 3}
  entries:
    adamw: optimizer=adamw schedule=cosine optimizer.lr=0.003 optimizer.betas=[0.9,0.99] optimizer.weight_decay=0.3
    sf_adamw: >-
      optimizer=sf_adamw optimizer.lr=0.018 optimizer.betas=[0.95,0.99] optimizer.weight_decay=0.15
      train.warmup_steps=2000
    sf_normuon: >-
      optimizer=sf_normuon optimizer.lr=0.015 optimizer.betas=[0.95,0.99] optimizer.momentum=0.9
      optimizer.weight_decay=0.25 optimizer.warmup_decay=true
  parts:
    vision: {horizons: [10000, 20000, 30000]}

claims:
  - says: SF-NorMuon is more accurate than AdamW at every horizon
    paper: "−0.034, −0.016, −0.005"
    of: adamw
    against: sf_normuon
    part: vision
    metric: val/accuracy
  - says: It is more accurate than SF-AdamW at every horizon
    paper: "−0.081, −0.026, −0.004"
    of: sf_adamw
    against: sf_normuon
    part: vision
    metric: val/accuracy
  - says: SF-AdamW trails AdamW at the two shorter horizons
    paper: "−0.047, −0.010"
    of: sf_adamw
    against: adamw
    part: vision
    metric: val/accuracy
    shortest: 2
