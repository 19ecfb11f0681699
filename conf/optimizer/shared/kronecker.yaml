# @package optimizer
# What FOAM, its ablations and both Shampoos share: the values that the FOAM paper ran on ViT.
lr: 2e-3
betas: [0.95, 0.995]
weight_decay: 4.2e-4
eps: ${if_relative:1e-4,1e-9}  # the least damping
check_every: 20
root: 2
block_size: 1024
grafting: true
bias_correction: true
routing: hidden  # all puts every tensor under the matrix rule
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
