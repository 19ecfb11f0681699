# @package optimizer
defaults:
- foam_hf
- _self_
