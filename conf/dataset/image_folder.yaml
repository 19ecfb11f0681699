# @package _global_
# Your own images: a directory for each class, alone or inside directories such as train/, val/ and test/.
defaults:
  - shared/images
  - _self_
  - override /model: vit_tiny

dataset:
  _target_: runner.data.images.directory.load_image_folder
  path: ???  # the directory
  val_path: null  # a directory of class directories to validate on
  test_path: null  # like val_path, but scored only for the final model
  named_splits: true  # false takes the directories in path as classes, and trains on all their images, whatever the names
  image_size: ${if_hf:auto,64}  # side length in pixels; the shorter side is scaled to this, and the centre is cropped
  channels: ${if_hf:auto,3}  # 3 for colour or 1 for grey, whatever the files contain
  val_size: null  # held out of the training images where there is no validation split; null is about a tenth, up to 5,000
  split_by: null  # content or index; null is content unless val_size is set, or resume=always finds a run split by index
