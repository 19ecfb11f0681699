# The SF-NorMuon paper's 772M: 772,177,920 parameters with GPT-2's tokenizer.
_target_: runner.models.gpt.GPT
width: 1280
layers: 36
heads: 10
checkpoint_activations: true  # recompute each block in the backward pass, to save memory
loss_chunk: 4096  # tokens whose logits are materialised at a time; null is all
