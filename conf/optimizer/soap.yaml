# SOAP: Adam in the eigenbases of Shampoo's factors.
_target_: optimizers.SOAP
lr: 3e-3
betas: [0.95, 0.95]
weight_decay: 0.01
eps: 1e-8
check_every: 10  # steps between updates of the bases
block_size: 1024
routing: hidden  # all puts every tensor under the matrix rule
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
