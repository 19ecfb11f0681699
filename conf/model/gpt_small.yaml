# A GPT for a laptop.
_target_: runner.models.gpt.GPT
width: 256
layers: 4
heads: 4
checkpoint_activations: false  # recompute each block in the backward pass, to save memory
loss_chunk: null  # tokens whose logits are materialised at a time; null is all
