"""From a command line to its jobs: overrides, config composition, sweeps and error messages."""
