# @package optimizer
defaults:
- foam_gpt_tiny
- _self_
max_eps: ${.eps}
