"""Set-up scripts and benchmarks."""
