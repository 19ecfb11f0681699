# @package optimizer
defaults:
- shampoo_vit_s16
- _self_
