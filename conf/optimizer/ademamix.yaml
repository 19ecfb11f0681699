# AdEMAMix: Adam with a second, slow momentum. As in its paper, that is brought in over the whole run.
_target_: optimizers.AdEMAMix
lr: 1e-3
betas: [0.9, 0.999]
beta3: 0.999  # the memory of the slow momentum; the paper's long runs take 0.9999
alpha: 5.0  # its weight
beta3_warmup: ${train.steps}
alpha_warmup: ${train.steps}
eps: 1e-8
weight_decay: 0.1
fallback_lr: null  # for the tensors outside the matrix rule; null is lr
fallback: []  # names or globs of more tensors for the fallback; "!name" takes one out
