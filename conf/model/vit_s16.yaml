# ViT-S/16 as in the FOAM paper: 22,050,664 parameters on ImageNet.
_target_: runner.models.vit.ViT
patch_size: 16  # side length in pixels; null splits any image into a 4x4 grid
width: 384
layers: 12
heads: 6
mlp_width: 1536  # null is 4 x width
dropout: 0.1
