"""Matrix functions and the precision of their products. No state."""
