# Schedule-free AdamW, with the schedulefree package's defaults.
_target_: optimizers.SFAdamW
lr: 0.0025
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.0
warmup_steps: ${train.warmup_steps}
decay_at: y  # or z
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
