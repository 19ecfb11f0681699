# @package optimizer
defaults:
- foam_vit_s16
- _self_
