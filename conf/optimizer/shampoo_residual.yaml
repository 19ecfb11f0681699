# Shampoo that keeps a basis for as long as it nearly diagonalises the factor.
defaults:
  - shampoo

tolerance: 0.1
