# @package optimizer
defaults:
- foam_vit_tiny
- _self_
