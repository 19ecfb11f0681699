"""`python3 -m scripts.test [PYTEST OPTIONS]` sets up .venv if needed, and runs the tests in it."""

import sys

from scripts.environment import run_module

if __name__ == "__main__":
    run_module(["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal", *sys.argv[1:]], for_tests=True)
