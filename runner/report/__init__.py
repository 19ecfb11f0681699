"""Figures and tables from the local records of runs. Needs no torch."""
