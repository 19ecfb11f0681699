shows: Whether the best settings, and the lead over AdamW, carry over to other widths and batch sizes.
figures: transfer

small:
  cost: about 190 minutes on two cores
  # The warm-up and SF-FOAM's checks come after the same number of examples at every batch size.
  use: experiment=small_language train.warmup_steps=${steps_for:512} train.log_every=${steps_for:512}
  trials: 40
  tune: &momentum {momentum: 2}  # NorMuon's starts from SF-NorMuon's
  entries:
    adamw: optimizer=adamw
    normuon: optimizer=normuon optimizer.momentum=0.8
    sf_normuon: optimizer=sf_normuon
    sf_foam: optimizer=sf_foam optimizer.check_every=${steps_for:320}
  parts:
    width: {use: train.steps=300, across: "model.width=32,64,128"}
    batch: {use: train.tokens=307200, across: "train.batch_size=4,16,64"}

# All ours, around the SF-NorMuon paper's 125M run.
paper:
  cost: about 800 runs of GPTs of 41M to 417M parameters, at 2.6B tokens each
  use: experiment=gpt_125m_fineweb train.warmup_steps=${steps_for:256000}
  data_sizes: {vocab_size: 50257}
  tune: *momentum
  entries:
    adamw: optimizer=adamw
    normuon: optimizer=normuon optimizer.momentum=0.8
    sf_normuon: optimizer=sf_normuon
    sf_foam: optimizer=sf_foam
  parts:
    width: {across: "model.width=384,768,1536"}
    batch: {use: train.tokens=2_621_440_000, across: "train.batch_size=128,512,2048"}

# The margin is the SF-NorMuon paper's largest gap to NorMuon.
claims:
  - {says: SF-NorMuon beats AdamW at every width, of: sf_normuon, against: adamw, part: width}
  - {says: It stays close to NorMuon at every width, of: sf_normuon, against: normuon, part: width, margin: 0.033}
  - {says: It beats AdamW at every batch size, of: sf_normuon, against: adamw, part: batch}
  - {says: It stays close to NorMuon at every batch size, of: sf_normuon, against: normuon, part: batch, margin: 0.033}
  - says: It does better against NorMuon at the smallest batch than at the largest
    of: sf_normuon
    against: normuon
    part: batch
    between: ["4", "64"]
  - {says: So does SF-FOAM, of: sf_foam, against: normuon, part: batch, between: ["4", "64"]}
