# @package optimizer
defaults:
- shampoo_hf
- _self_
