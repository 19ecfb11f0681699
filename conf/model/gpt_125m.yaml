# The SF-NorMuon paper's 125M: 123,568,128 parameters with GPT-2's tokenizer.
_target_: runner.models.gpt.GPT
width: 768
layers: 12
heads: 6
checkpoint_activations: false  # recompute each block in the backward pass, to save memory
loss_chunk: null  # tokens whose logits are materialised at a time; null is all
