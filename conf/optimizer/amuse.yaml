# AMUSE: schedule-free Muon whose y moves towards x, with its authors' values for language models.
_target_: optimizers.AMUSE
lr: 0.01
betas: [0.6, 0.999]  # the first place of y between z and x; the memory of the fallback's second moment
rho: 0.8  # how fast y moves towards x
momentum: 0.95
weight_decay: 0.05
warmup_steps: ${train.warmup_steps}  # at least 1
polar: paper  # fast, paper or svd
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
