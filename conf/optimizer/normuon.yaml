# NorMuon under a schedule.
_target_: optimizers.NorMuon
lr: 0.01
momentum: 0.95
beta2: 0.95  # the memory of the row statistics
weight_decay: 0.05
eps: 1e-8
nesterov: false
row_norm: true
polar: fast  # fast, paper or svd
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
