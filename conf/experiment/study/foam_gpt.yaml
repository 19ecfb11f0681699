shows: FOAM, Shampoo, the residual rule, SOAP and AdamW on a language model.
figures: methods
timed: true

small:
  cost: about 40 minutes on two cores
  use: experiment=small_language train.steps=1200 train.warmup_steps=60
  trials: 40
  arms:
    foam: {use: optimizer=foam, tune: {lr: 2, eps max_eps: 10}}
    shampoo: {use: optimizer=shampoo, tune: {lr: 2, eps: 10}}
    shampoo_residual: {use: optimizer=shampoo_residual, tune: {lr: 2, eps: 10}}
    soap: {use: optimizer=soap, tune: {lr: 2, weight_decay: 4}}
    adamw: {use: optimizer=adamw, tune: {lr: 2, weight_decay: 4}}

# The paper took one of these three rates for all, and does not say which. Trying them on each optimizer is ours, as
# are the residual rule's tolerance, SOAP's interval and routing, and the seeds.
paper:
  cost: 30 runs of a 247M GPT, 106B tokens in all
  use: experiment=gpt_247m_wikitext103 optimizer.betas=[0.95,0.99] optimizer.weight_decay=1e-2
  data_sizes: {vocab_size: 50257}
  trials: 3
  arms:
    foam:
      use: >-
        optimizer=foam optimizer.routing=all optimizer.check_every=75 optimizer.eps=1e-12
        optimizer.max_eps=1e-10 optimizer.tau=0.4
      tune: &rates {lr: [1e-3, 3.5e-3, 6e-3]}
    shampoo:
      use: optimizer=shampoo optimizer.routing=all optimizer.check_every=75 optimizer.eps=1e-12
      tune: *rates
    shampoo_residual:
      use: optimizer=shampoo_residual optimizer.routing=all optimizer.check_every=75 optimizer.eps=1e-12
      tune: *rates
    soap: {use: optimizer=soap optimizer.routing=all optimizer.check_every=75, tune: *rates}
    adamw: {use: optimizer=adamw, tune: *rates}

claims:
  - says: FOAM ends below Shampoo
    paper: perplexity 18.22 and 18.26
    of: foam
    against: shampoo
  - says: It ends below the residual rule
    paper: "18.33"
    of: foam
    against: shampoo_residual
  - says: It ends below SOAP
    paper: "18.33"
    of: foam
    against: soap
  - says: It ends below AdamW
    paper: "18.37"
    of: foam
    against: adamw
  - says: It takes less time than Shampoo
    paper: "−1%"
    of: foam
    against: shampoo
    metric: time/train
    relative: true
