"""python -m runner.compare NAME NAME …"""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.compare.command import add_launch_options, parse_path, parse_positive_int, run_with_exit_status
from runner.compare.pipeline import MAX_DEFAULT_JOBS, run_comparison
from runner.compare.specification import BASE_WIDTH_KEY, Arm, ComparisonSpec
from runner.compare.validation import validate_spec
from runner.launch.compose import compose_config
from runner.launch.overrides import get_override_key, normalize_overrides
from runner.report.comparison_page import build_comparison_sections, write_comparison_page
from runner.report.result import ResultFile
from runner.report.verdicts import run_all_paired_tests
from runner.tracking.wandb_comparison import log_comparison
from runner.tuning.launcher import LaunchConfig
from runner.tuning.search import DEFAULT_MAX_TRIALS


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    options = build_parser().parse_intermixed_args(arguments)
    return run_with_exit_status(lambda: _compare_arms(options, arguments), "comparison")


def _compare_arms(options: argparse.Namespace, arguments: list[str]) -> None:
    arms = [Arm.from_optimizer(word) for word in options.words if not _is_override(word)]
    arms += [Arm.from_command_line(*entry) for entry in options.entry]
    spec = ComparisonSpec(
        arms=sorted(arms, key=lambda arm: _find_argument_index(arm, arguments)),
        overrides=normalize_overrides(list(filter(_is_override, options.words))),
        seeds=range(1, options.seeds + 1),
        trial_directory=options.output / "trials",
        final_directory=options.output / "final",
        max_trials=options.trials,
        horizons=options.horizons,
        across=options.across and normalize_overrides([options.across])[0],
        tune_at=options.tune_at,
        added_keys=dict(options.tune),
        fixed_keys=[key.removeprefix("optimizer.") for key in options.fix],
        config_dir=options.config_dir,
    )
    validate_spec(spec)
    if spec.applies_width_rule:
        print(
            f"--tune-at scales the settings to each width. To keep them as they are, add {BASE_WIDTH_KEY}=null.",
            flush=True,
        )
    result = run_comparison(spec, options.output, LaunchConfig(options.jobs, None, options.ranks, options.config_dir))
    ResultFile(comparisons=[result]).save(options.output)
    peer_groups = result.group_by_horizon()
    verdicts = run_all_paired_tests(peer_groups)
    sections = build_comparison_sections(peer_groups, verdicts, result.across)
    print("", *(finding for section in sections for finding in section.findings), sep="\n", flush=True)
    command = shlex.join(["python", "-m", "runner.compare", *arguments])
    page = write_comparison_page(sections, verdicts, result, options.output, command)
    print(f"\nFigures and tables: {page}")
    # An arm's own W&B keys do not apply to the summary run.
    overrides = [text for text in spec.arms[0].overrides if not get_override_key(text).startswith("wandb.")]
    config = compose_config(spec.build_overrides(Arm("", overrides), spec.values[0], False), spec.config_dir)
    log_comparison(options.output, [arm.label for arm in spec.arms], command, config.wandb.model_dump())


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m runner.compare",
        description="Tune each optimizer equally, run the winners on fresh seeds, and say which is better.",
        epilog="Example: python -m runner.compare adamw sf_normuon mine --config-dir DIR experiment=small_language",
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("words", nargs="*", metavar="NAME | KEY=VALUE", help="the optimizers, baseline first, and overrides for all")
    add("--entry", nargs=2, action="append", default=[], metavar=("LABEL", "OVERRIDES"), help="a labelled variant")
    add("--trials", type=parse_positive_int, default=DEFAULT_MAX_TRIALS, metavar="N", help=f"a search's cap {default}")
    add("--seeds", type=parse_positive_int, default=5, metavar="N", help=f"for the verdicts {default}")
    add("--horizons", type=_parse_horizons, default=[], metavar="N,N", help="numbers of steps to compare at")
    add("--across", metavar="KEY=A,B", help="repeat the comparison at each value")
    add("--tune-at", metavar="VALUE", help="tune only at this value of --across, and keep the settings at the others")
    add("--tune", type=_parse_factor, action="append", default=[], metavar="KEY=FACTOR", help="search this key too")
    add("--fix", action="append", default=[], metavar="KEY", help="do not search this key")
    add("--output", type=parse_path, default=Path("results/runs/compare"), metavar="DIR", help=default)
    add_launch_options(parser, f"one for each core, up to {MAX_DEFAULT_JOBS}; 1 on a GPU")
    return parser


def _is_override(word: str) -> bool:
    return "=" in word or word.startswith("~")


def _find_argument_index(arm: Arm, arguments: list[str]) -> int:
    """argparse does not keep the order of names and --entry among each other."""
    indices = [index for index, word in enumerate(arguments) if word == arm.label]
    return next(
        (index for index in indices if not index or arguments[index - 1] not in ("--config-dir", "--output")), 0
    )


def _parse_horizons(text: str) -> list[int]:
    return sorted({parse_positive_int(part.strip()) for part in text.split(",")})


def _parse_factor(text: str) -> tuple[str, float]:
    key, _, factor = text.partition("=")
    try:
        if 1 < float(factor) <= 1000:
            return key.removeprefix("optimizer."), float(factor)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"it needs a key and a factor above 1 and up to 1000, as in tau=2, not {text!r}")


if __name__ == "__main__":
    sys.exit(main())
