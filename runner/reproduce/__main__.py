"""python -m runner.reproduce NAME"""

__lazy_modules__ = ["runner.reproduce.dry_run", "runner.reproduce.proxy"]  # a redraw does not wait for torch

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.compare.command import add_launch_options, parse_path, run_with_exit_status
from runner.compare.pipeline import run_comparison
from runner.errors import UserError
from runner.launch.compose import PACKAGE_DIRECTORY
from runner.launch.overrides import normalize_overrides
from runner.report.result import RESULT_FILE, ComparisonResult, ResultFile
from runner.reproduce.dry_run import list_commands
from runner.reproduce.page import list_provenance_values, write_study_page
from runner.reproduce.proxy import measure_proxy
from runner.reproduce.result_file import load_result_file
from runner.reproduce.study import ProxyGrid, Scale, Study, build_specs, list_study_names, load_study
from runner.system.process import count_available_cores
from runner.tuning.launcher import LaunchConfig

COMMITTED_RESULTS = PACKAGE_DIRECTORY.parent / "results"  # in a clone
LOCATION_KEYS = ("dataset.path", "dataset.cache", "wandb.", "hydra")  # prefixes of overrides that change no result


def main(argv: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_intermixed_args(argv)
    options.overrides = normalize_overrides(options.overrides)
    action = _print_studies if options.name is None else _redraw_study if options.redraw else _run_study
    return run_with_exit_status(lambda: action(options), "study")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m runner.reproduce", description="Run a study from the papers, and draw its figures and tables."
    )
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="a study, or the path of its file; leave it out to list them")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, such as dataset.path=DIR")
    add("--add", action="append", default=[], metavar="OPTIMIZER", help="enter your own optimizer too")
    add("--part", action="append", default=[], metavar="NAME", help="run only this part, and keep the others' results")
    add("--scale", choices=["small", "paper"], help="(default: small, if the study has it)")
    add("--dry-run", action="store_true", help="print the commands, and run none")
    add("--redraw", action="store_true", help="draw again from data.json, in --figures or else in results/NAME")
    add("--output", type=parse_path, default=Path("results/runs/studies"), metavar="DIR", help="(default: %(default)s)")
    add("--figures", type=parse_path, metavar="DIR", help="for the figures and data.json (default: OUTPUT/NAME-SCALE)")
    add_launch_options(parser, "one for each core if small, else 1")
    return parser


def _print_studies(options: argparse.Namespace) -> None:
    for name in list_study_names():
        study = load_study(name)
        costs = [f"{scale}: {getattr(study, scale).cost}" for scale in ("small", "paper") if getattr(study, scale)]
        print(f"{name:18}{study.description}", *costs, sep=f"\n{'':18}")
    print("\nRun one with: python -m runner.reproduce NAME [--scale paper] [--dry-run]")


def _redraw_study(options: argparse.Namespace) -> None:
    claims, committed = load_study(options.name).claims, COMMITTED_RESULTS / Path(options.name).stem
    directory = options.figures or committed
    if not (directory / RESULT_FILE).exists():
        if not (committed / RESULT_FILE).exists():
            raise UserError(f"there is no {RESULT_FILE} in {directory}, and none is committed for {options.name}")
        print(f"{directory} has no {RESULT_FILE}, so it gets a copy of the one in {committed}.")
        load_result_file(committed).save(directory)
    print(write_study_page(directory, claims))


def _run_study(options: argparse.Namespace) -> None:
    study, name = load_study(options.name), Path(options.name).stem
    scale_name = options.scale or ("small" if study.small else "paper")
    if (scale := getattr(study, scale_name)) is None:
        raise UserError(f"{options.name} has no {scale_name} scale")
    if (options.add or options.part) and not getattr(scale, "entries", None):
        raise UserError(f"{name} is not built on runner.compare, so it takes neither --add nor --part")
    directory = options.figures or options.output / f"{name}-{scale_name}"
    overrides = [override for override in options.overrides if not override.lstrip("+").startswith(LOCATION_KEYS)]
    result = ResultFile(
        study=name, description=study.description, scale=scale_name, figures=study.figures, overrides=overrides
    )
    if not isinstance(scale, ProxyGrid):
        result.comparisons = _run_comparisons(options, study, scale, result, directory)
    elif options.overrides:
        raise UserError(f"{name} trains no model, so it cannot take {options.overrides[0]}")
    elif options.dry_run:
        print(f"# {name} trains no model, so it has no commands. It takes {scale.cost}.")
    else:
        result.proxy = measure_proxy(scale, options.output / "proxy")
    if options.dry_run:
        return
    notice = describe_corpus_change(result, COMMITTED_RESULTS / name) if scale_name == "small" else None
    result.save(directory)
    print(*filter(None, [notice, write_study_page(directory, study.claims)]), sep="\n")


def _run_comparisons(
    options: argparse.Namespace, study: Study, scale: Scale, result: ResultFile, directory: Path
) -> list[ComparisonResult]:
    """Those that --part leaves out are taken from the results in `directory`."""
    if unknown := [part for part in options.part if part not in scale.parts]:
        raise UserError(f"there is no part {unknown[0]}. Choose from: {', '.join(scale.parts)}")
    output = options.output / result.scale
    specs = build_specs(study, result.study, scale, options.overrides, options.add, output, options.config_dir)
    launch_config = LaunchConfig(options.jobs, None, options.ranks, options.config_dir)
    if scale.arms and result.scale == "small":  # one thread each, so that the losses do not depend on the cores
        jobs = options.jobs or max(1, count_available_cores() // options.ranks)
        launch_config = LaunchConfig(jobs, 1, options.ranks, options.config_dir)
    selected = [part for part in specs if part in options.part or not options.part]
    by_part = {} if options.dry_run or len(selected) == len(specs) else _read_existing_parts(directory, result)
    for part in selected:
        if options.dry_run:
            heading = [f"# {part}"] if part else []
            print(*heading, *list_commands(specs[part], scale.data_sizes, launch_config), sep="\n")
        else:
            print(f"{result.study}, {part or result.scale}. The whole study takes {scale.cost}.", flush=True)
            by_part[part] = run_comparison(specs[part], output, launch_config).model_copy(update={"part": part})
    return [by_part[part] for part in specs if part in by_part]


def _read_existing_parts(directory: Path, result: ResultFile) -> dict[str | None, ComparisonResult]:
    if not (directory / RESULT_FILE).exists():
        return {}
    existing = load_result_file(directory)
    for key in ("study", "scale", "figures", "overrides"):
        if getattr(existing, key) != getattr(result, key):
            raise UserError(f"{directory} holds results that differ in their {key}. Give another --figures")
    return {comparison.part: comparison for comparison in existing.comparisons}


def describe_corpus_change(result: ResultFile, committed: Path) -> str | None:
    if not (committed / RESULT_FILE).exists():
        return None
    new, old = (list_provenance_values(each, "fingerprints", "data") for each in (result, load_result_file(committed)))
    if set(new) <= set(old):
        return None
    return (
        f"The corpus of these runs ({', '.join(new)}) differs from that of {committed} ({', '.join(old)}), so their "
        "losses do not compare. The built-in corpus changes with Python's version."
    )


if __name__ == "__main__":
    sys.exit(main())
