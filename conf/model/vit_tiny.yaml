# A Vision Transformer small enough for a laptop's CPU.
_target_: runner.models.vit.ViT
patch_size: null  # side length in pixels; null splits any image into a 4x4 grid
width: 96
layers: 2
heads: 3
mlp_width: 256  # null is 4 x width
dropout: 0.0
