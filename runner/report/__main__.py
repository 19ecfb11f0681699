"""python -m runner.report DIR"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.errors import UserError
from runner.report.build import MAX_FIGURES, write_report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m runner.report", description="Write DIR/report/index.html, with its figures and tables."
    )
    add = parser.add_argument
    add("directory", type=Path, metavar="DIR", help="a run's directory, or any directory above runs")
    add("--baseline", metavar="NAME", help="the optimizer that speed-ups are over (default: adamw, or else the worst)")
    add("--target", type=float, metavar="LOSS", help="the validation loss to reach (default: the baseline's last)")
    add("--pool-code", action="store_true", help="average seeds even if different code made them")
    add("--max-figures", type=int, default=MAX_FIGURES, metavar="N", help="draw at most N (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        page, skipped = write_report(
            args.directory, args.baseline, args.target, pool_code=args.pool_code, max_figures=args.max_figures
        )
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for name, reason in skipped:
        print(f"left out {name}: {reason}", file=sys.stderr)
    print(page)
    return 0


if __name__ == "__main__":
    sys.exit(main())
