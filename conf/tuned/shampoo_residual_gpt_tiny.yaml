# @package optimizer
defaults:
- shampoo_gpt_tiny
- _self_
