# torchvision's ResNet-18.
_target_: runner.models.resnet.ResNet18
small_stem: null  # a 3x3 stem and no max-pool; null uses it for images of up to 64 pixels
