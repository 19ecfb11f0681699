# @package _global_
# Fashion-MNIST: grey 28x28 images of clothes in 10 classes.
defaults:
  - shared/images
  - _self_
  - override /model: vit_tiny

dataset:
  _target_: runner.data.images.torchvision_datasets.load_torchvision_images
  source: FashionMNIST  # torchvision's name for it
  path: null  # the directory of the four files, or torchvision's root; null downloads them
  val_size: 2000  # held out of the training split, the same for every seed
  image_size: ${if_hf:auto,null}  # side length in pixels; null keeps the source's, and auto is the model's
  channels: ${if_hf:auto,null}  # 1 or 3; null and auto as for image_size
