"""The commands that a study would run."""

import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.compare.pipeline import build_final_overrides
from runner.compare.specification import Arm, ComparisonSpec
from runner.launch.compose import compose_config
from runner.reproduce.memory_usage import estimate_memory_usage
from runner.tuning.launcher import LaunchConfig
from runner.tuning.search import get_start_point, get_values


def list_commands(spec: ComparisonSpec, data_sizes: dict[str, int], launch_config: LaunchConfig) -> list[str]:
    """With `data_sizes`, comments first give each arm's memory, at the first value of all that it sweeps."""
    lines = ["# Memory, without activations:"] if data_sizes else []
    for arm in spec.arms if data_sizes else ():
        sweep = OverridesParser.create().parse_overrides(arm.sweep)
        first_values = [f"{each.get_key_element()}={next(each.sweep_string_iterator())}" for each in sweep]
        config = compose_config([*spec.build_overrides(arm, spec.values[-1], True), *first_values], spec.config_dir)
        lines.append(f"#   {arm.label}: {estimate_memory_usage(config, data_sizes, launch_config.ranks)}")
    if spec.cold_start:
        return [*lines, _format_compare_command(spec, launch_config.ranks)]
    jobs = [job for arm in spec.arms for job in spec.build_jobs(arm, None)]
    for job in (job for job in jobs if job.space):
        keys = " and ".join(dimension.key for dimension in job.space)
        overrides = job.build_trial_overrides(get_values(job.space, get_start_point(job.space)), spec.trial_directory)
        lines.append(f"# {job.label}: the first of at most {spec.max_trials} trials; the rest move {keys}")
        lines.append(launch_config.format_command(overrides))
    note = " BEST stands for the best trial's value." if any(job.space for job in jobs) else ""
    lines.append(f"# The results{', one at a time' if spec.timed else ''}.{note}")
    for seed in spec.seeds:
        for job in jobs:
            values = {key: "BEST" for dimension in job.space for key in dimension.grid_values[0]}
            lines.append(
                launch_config.format_command(build_final_overrides(spec, job, values, seed, spec.final_directory))
            )
    return lines


def _format_compare_command(spec: ComparisonSpec, ranks: int) -> str:
    words = []
    for arm in spec.arms:
        is_plain = arm == Arm.from_optimizer(arm.label)
        words += [arm.label] if is_plain else ["--entry", arm.label, shlex.join(arm.overrides)]
    words += [*spec.overrides, f"--trials={spec.max_trials}", f"--seeds={len(spec.seeds)}"]
    words += [f"--tune={key}={factor:g}" for key, factor in spec.added_keys.items()]
    options = {"horizons": ",".join(map(str, spec.horizons)), "across": spec.across, "config-dir": spec.config_dir}
    words += [f"--{name}={value}" for name, value in (options | {"ranks": ranks > 1 and ranks}).items() if value]
    return shlex.join(["python", "-m", "runner.compare", *words])
