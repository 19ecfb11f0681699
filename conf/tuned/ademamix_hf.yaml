# @package optimizer
# For fine-tuning: see docs/pretrained.md. Otherwise the optimizer's own default.
lr: ${if_pretrained:1e-4,1e-3}
