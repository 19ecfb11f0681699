"""`python3 -m scripts.train [OVERRIDES]` sets up .venv if needed, and runs `python -m runner` in it."""

import sys

from scripts.environment import run_module

if __name__ == "__main__":
    run_module(["runner", *sys.argv[1:]], for_tests=False)
