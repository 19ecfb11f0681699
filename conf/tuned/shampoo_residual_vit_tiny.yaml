# @package optimizer
defaults:
- shampoo_vit_tiny
- _self_
