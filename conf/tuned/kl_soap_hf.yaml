# @package optimizer
# For fine-tuning: see docs/pretrained.md. Otherwise the optimizer's own default.
lr: ${if_pretrained:${if_batch_norm:1e-3,1e-4},3e-3}
