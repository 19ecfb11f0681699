# Schedule-free FOAM: our own combination, in neither paper.
_target_: optimizers.SFFOAM
lr: 0.01
betas: [0.9, 0.995]  # the place of y between z and x; the memory of the factors
momentum: 0.0
weight_decay: 0.05
warmup_steps: ${train.warmup_steps}
damping: relative  # in units of each factor's mean eigenvalue; absolute is in units of squared gradient
eps: ${if_relative:1e-4,1e-9}  # the least damping
max_eps: ${if_relative:3e-2,3e-7}  # a factor that needs more damping than this is refreshed
tau: 0.75
check_every: 20
root: 2
block_size: 1024
routing: hidden  # all puts every tensor under the matrix rule
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
matmul_dtype: null  # bfloat16, float32 or float64; null is the fastest that is safe
