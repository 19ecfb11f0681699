# Muon, with torch's defaults and its steps matched to AdamW's in size.
_target_: optimizers.Muon
lr: 1e-3
weight_decay: 0.1
momentum: 0.95
nesterov: true
polar: paper  # fast, paper or svd
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
