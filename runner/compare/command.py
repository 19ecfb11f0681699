"""What the commands that launch many runs have in common: their options, and how they end."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.errors import JobExit, UserError
from runner.launch.messages import CONFIG_ERRORS, describe_config_error


def add_launch_options(parser: argparse.ArgumentParser, jobs_default: str) -> None:
    add = parser.add_argument
    add("--config-dir", type=parse_path, metavar="DIR", help="the directory of your plug-ins")
    add("--jobs", type=parse_positive_int, metavar="N", help=f"runs at once (default: {jobs_default})")
    add("--ranks", type=parse_positive_int, default=1, metavar="N", help="run each command under torchrun, on N ranks")


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a positive integer, not {text!r}")
    return int(text)


def run_with_exit_status(action: Callable[[], None], noun: str) -> int:
    def raise_exit(number: int, frame: Any) -> None:
        raise JobExit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, raise_exit)
    try:
        action()
    except JobExit as stopped:
        print(f"The {noun} was stopped. Repeat the command to resume it.")
        return stopped.args[0]
    except (UserError, *CONFIG_ERRORS) as error:
        print(f"error: {describe_config_error(error)}", file=sys.stderr)
        return 1
    return 0
