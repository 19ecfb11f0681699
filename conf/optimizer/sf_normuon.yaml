# Schedule-free NorMuon, with the paper's values for language models.
_target_: optimizers.SFNorMuon
lr: 0.01
betas: [0.9, 0.95]  # the place of y between z and x; the memory of the row statistics
momentum: 0.8
weight_decay: 0.05
eps: 1e-8
warmup_steps: ${train.warmup_steps}
warmup_decay: false  # true warms the decay up too, as the authors' code does
decay_at: z  # or y
row_norm: true
polar: fast  # fast, paper or svd
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
