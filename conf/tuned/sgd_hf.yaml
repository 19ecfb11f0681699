# @package optimizer
# For fine-tuning: see docs/pretrained.md. Otherwise the optimizer's own default.
lr: ${if_pretrained:${if_batch_norm:0.1,0.01},0.1}
