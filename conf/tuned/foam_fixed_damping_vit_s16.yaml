# @package optimizer
defaults:
- foam_vit_s16
- _self_
max_eps: ${.eps}
