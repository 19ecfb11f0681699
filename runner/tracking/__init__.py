"""Reports the progress of a run to the terminal and to W&B. The run directory is the authoritative record."""
