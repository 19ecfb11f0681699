# @package _global_
# CIFAR-10: colour 32x32 images in 10 classes.
defaults:
  - shared/images
  - _self_
  - override /model: resnet18

dataset:
  _target_: runner.data.images.torchvision_datasets.load_torchvision_images
  source: CIFAR10  # torchvision's name for it
  path: null  # the directory in which the Python archive was extracted; null downloads it
  val_size: 5000  # held out of the training split, the same for every seed
  crop: pad
  flip: true
  image_size: ${if_hf:auto,null}  # side length in pixels; null keeps the source's, and auto is the model's
  channels: ${if_hf:auto,null}  # 1 or 3; null and auto as for image_size
