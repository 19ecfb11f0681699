# @package optimizer
defaults:
- foam_hf
- _self_
max_eps: ${.eps}
