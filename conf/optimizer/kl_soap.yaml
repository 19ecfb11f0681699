# KL-SOAP: SOAP whose factors whiten each other, with the defaults of its authors' code.
_target_: optimizers.KLSOAP
lr: 3e-3  # SOAP's; the authors' code has 1e-4
betas: [0.9, 0.98]
weight_decay: 0.01
eps: 1e-8
check_every: 10  # steps between updates of the bases
block_size: 1024
routing: hidden  # all puts every tensor under the matrix rule
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
