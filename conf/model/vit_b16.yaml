# ViT-B/16: 86,567,656 parameters on ImageNet.
_target_: runner.models.vit.ViT
patch_size: 16  # side length in pixels; null splits any image into a 4x4 grid
width: 768
layers: 12
heads: 12
mlp_width: 3072  # null is 4 x width
dropout: 0.0
