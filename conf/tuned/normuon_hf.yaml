# @package optimizer
# For fine-tuning: see docs/pretrained.md. Otherwise the optimizer's own default.
lr: ${if_pretrained:${if_batch_norm:2e-3,3e-4},0.01}
