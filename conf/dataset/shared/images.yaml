# @package _global_
# The keys that every image data set has.
dataset:
  mean: ${if_hf:auto,null}  # of each channel, for pixels from 0 to 1; null is the data set's default, and auto the model's
  std: ${if_hf:auto,null}  # the standard deviation of each channel; null and auto as for mean
  crop: none  # none, pad (shift by up to an eighth of the side), resized (8 to 100% of the area) or inception (5 to 100%)
  flip: false  # mirror half of the images
  randaugment_ops: 0  # RandAugment operations per image; 0 is off
  randaugment_magnitude: 9  # 0 to 30
  mixup: 0.0  # alpha of Beta(alpha, alpha); 0 is off
  label_smoothing: 0.0  # in the training loss only
  workers: null  # processes that prepare batches; null selects a count from the cores
  cache: null  # for downloads and fingerprints; null is anytime-runner in XDG_CACHE_HOME or ~/.cache

train:
  batch_size: 64
