"""The papers' studies: their sweeps, figures and tables."""
