# @package optimizer
defaults:
- foam_gpt_tiny
- _self_
