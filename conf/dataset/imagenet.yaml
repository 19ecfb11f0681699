# @package _global_
# ImageNet-1k from the Hugging Face Hub, augmented as in the FOAM paper.
defaults:
  - shared/images
  - _self_
  - override /model: vit_s16

dataset:
  _target_: runner.data.images.hub.load_hub_images
  repository: ILSVRC/imagenet-1k  # gated: accept its terms and log in first
  path: null  # a local copy of the repository, read instead of the Hub
  config: null  # the repository's configuration; null is its default
  revision: null  # a branch, tag or commit; null is the latest
  image_column: image  # of the type Image
  label_column: label  # of the type ClassLabel
  held_out_split: validation  # the labelled split that is scored as "test"
  val_size: 10000  # held out of the training split; null trains on all of it and validates on held_out_split
  image_size: ${if_hf:auto,224}  # side length in pixels
  crop: resized  # the crop and the flip are our choice; the four values below are the paper's
  flip: true
  randaugment_ops: 2
  randaugment_magnitude: 15
  mixup: 0.2
  label_smoothing: 0.1
