# @package optimizer
defaults:
- foam_vit_tiny
- _self_
max_eps: ${.eps}
