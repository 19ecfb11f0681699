shows: Every method, tuned equally from a cold start, on language and on images.
figures: rivals

small:
  cost: about 85 minutes for each of its two parts, on two cores
  use: train.steps=300 train.warmup_steps=30 train.log_every=30
  trials: 40
  entries: &every
    adamw: optimizer=adamw
    sgd: optimizer=sgd
    ademamix: optimizer=ademamix
    sf_adamw: optimizer=sf_adamw
    muon: optimizer=muon
    normuon: optimizer=normuon
    sf_normuon: optimizer=sf_normuon
    amuse: optimizer=amuse
    shampoo: optimizer=shampoo
    foam: optimizer=foam
    sf_foam: optimizer=sf_foam
    soap: optimizer=soap
    kl_soap: optimizer=kl_soap
  parts:
    language: {use: experiment=small_language}
    vision: {use: experiment=small_vision}

# The two papers' workloads. The rest is ours.
paper:
  cost: about 400 runs of the 125M GPT at 2.6B tokens, and as many of ViT-S/16 for 90 epochs of ImageNet
  data_sizes: {vocab_size: 50257, classes: 1000, channels: 3}
  entries: *every
  parts:
    language: {use: experiment=gpt_125m_fineweb}
    vision: {use: experiment=vit_s16_imagenet}
