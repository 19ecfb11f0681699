"""The machine and the process: device, precision, timers, ranks, signals and files."""
