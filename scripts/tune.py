"""Tune every optimizer for one workload, as runner.compare does, and write conf/tuned/ and results/tuning/.

python -m scripts.tune
python -m scripts.tune dataset=fashion_mnist dataset.path=DIR
"""

import argparse
from pathlib import Path

import yaml

from optimizers.foam import resolve_damping_defaults
from runner.compare.pipeline import run_comparison
from runner.compare.specification import Arm, ComparisonSpec
from runner.launch.compose import CONFIG_DIRECTORY, compose_config
from runner.launch.overrides import normalize_overrides
from runner.report.formats import Number, TableRow, write_csv
from runner.report.result import ArmResult
from runner.report.values import Values
from runner.system.files import write_text
from runner.tuning.launcher import LaunchConfig
from runner.tuning.search import DEFAULT_MAX_TRIALS
from runner.tuning.search_space import format_overrides

# An ablation inherits the values of the method that it changes, apart from the keys that define it.
ABLATIONS: dict[str, tuple[str, Values]] = {
    "foam_fixed_damping": ("foam", {"max_eps": "${.eps}"}),
    "foam_no_refresh": ("foam", {}),
    "shampoo_residual": ("shampoo", {}),
}


def tune_optimizers(names: list[str], workload: list[str], max_trials: int, jobs: int, output: Path) -> list[ArmResult]:
    spec = ComparisonSpec(
        arms=list(map(Arm.from_optimizer, names)),
        overrides=["schedule=auto", *workload],
        seeds=[],
        trial_directory=output,
        final_directory=output,
        max_trials=max_trials,
    )
    return run_comparison(spec, output, LaunchConfig(jobs, threads=1, ranks=1)).arms


def build_trial_rows(arm: ArmResult) -> list[TableRow]:
    return [
        {
            "optimizer": arm.label,
            "overrides": " ".join(format_overrides(trial.values)),
            "val/loss": Number(round(trial.loss, 4)),
            "chosen": "yes" if trial is arm.search.best_trial else "",
            "on the edge": " ".join(arm.search.boundary_keys) if trial is arm.search.best_trial else "",
        }
        for trial in arm.search.trials
    ]


def build_tuned_values(name: str, chosen: Values) -> Values:
    """As the keys of a YAML file, where a list is replaced as a unit."""
    optimizer = compose_config([f"optimizer={name}", "tuned=none", *format_overrides(chosen)]).optimizer
    values = {key: optimizer[key] for key in (key.partition(".")[0] for key in chosen)}
    # A value that is tuned under one kind of damping must not reach the other, which keeps its defaults.
    for key in values.keys() & {"eps", "max_eps"} if "damping" in optimizer else ():
        by_damping = {kind: resolve_damping_defaults(kind, None, None)[key] for kind in ("relative", "absolute")}
        by_damping[optimizer["damping"]] = values[key]
        values[key] = "${{if_relative:{relative},{absolute}}}".format(**by_damping)
    return values


def write_ablations(model: str) -> None:
    for name, (method, values) in ABLATIONS.items():
        text = yaml.safe_dump({"defaults": [f"{method}_{model}", "_self_"], **values}, sort_keys=False)
        write_text(Path(f"conf/tuned/{name}_{model}.yaml"), "# @package optimizer\n" + text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="the workload, as for python -m runner")
    parser.add_argument("--trials", type=int, default=DEFAULT_MAX_TRIALS, help="the cap on each search")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    options = parser.parse_args()
    overrides = normalize_overrides(options.overrides)
    workload = compose_config(overrides).names
    names = sorted(path.stem for path in CONFIG_DIRECTORY.glob("optimizer/*.yaml") if path.stem not in ABLATIONS)
    arms = tune_optimizers(names, overrides, options.trials, options.jobs, Path("results/runs/tuning"))

    path = Path("results/tuning") / f"{workload.model}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(path, [row for arm in arms for row in build_trial_rows(arm)])
    heading = f"# @package optimizer\n# Tuned on {workload.dataset}: see {path.as_posix()}.\n"
    for arm in arms:
        text = yaml.safe_dump(build_tuned_values(arm.label, arm.search.chosen), sort_keys=False)
        write_text(Path(f"conf/tuned/{arm.label}_{workload.model}.yaml"), heading + text)
    write_ablations(workload.model)


if __name__ == "__main__":
    main()
