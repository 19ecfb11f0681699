# A GPT that trains in half a minute on two CPU cores.
_target_: runner.models.gpt.GPT
width: 128
layers: 2
heads: 2
checkpoint_activations: false  # recompute each block in the backward pass, to save memory
loss_chunk: null  # tokens whose logits are materialised at a time; null is all
