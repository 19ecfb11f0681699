"""Trains one run. Start reading at `job`."""
