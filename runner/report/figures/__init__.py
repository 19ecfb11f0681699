"""Figures. Only `canvas` imports matplotlib."""
