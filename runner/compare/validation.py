"""Rejects a comparison that would be unfair or cannot run, before anything is trained."""

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.compare.specification import ComparisonSpec
from runner.errors import UserError
from runner.launch.overrides import get_override_key
from runner.report.result import LENGTH_KEYS
from runner.tracking.wandb_logger import is_under_sweep_agent
from runner.tuning.search_space import compose_values

RESERVED_KEYS = {"seed", "output", "hydra.sweep.dir"}
WORKLOAD_KEYS = {"model", "dataset", "task", "experiment", "init_from"}


def validate_spec(spec: ComparisonSpec) -> None:
    labels = [arm.label for arm in spec.arms]
    if len(labels) < 2:
        raise UserError("name two or more optimizers, as in: python -m runner.compare adamw sf_normuon")
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise UserError(f"{duplicates[0]} is named twice. --entry LABEL OVERRIDES gives a variant a name of its own")
    if len(spec.seeds) < 2:
        raise UserError("--seeds must be at least 2, or there is no interval")
    if is_under_sweep_agent():
        raise UserError("WANDB_SWEEP_ID is set, so W&B would put every run of the comparison into one. Unset it")
    if spec.tune_at is not None and spec.tuned_value not in spec.values:
        raise UserError(
            f"--tune-at {spec.tune_at} must be one of the values of --across, as in"
            " --across model.width=32,64,128 --tune-at 32"
        )
    _validate_overrides(spec)
    numeric_keys = {
        key
        for arm in spec.arms
        for value in spec.values
        for key, number in compose_values(spec.build_overrides(arm, value, False), spec.config_dir).items()
        if isinstance(number, int | float)
    }
    for key in [*spec.added_keys, *spec.fixed_keys]:
        if key not in numeric_keys and (key in spec.added_keys or f"{key}.0" not in numeric_keys):
            raise UserError(f"no entry has a number under the key {key}, so it cannot be tuned or fixed")
    if conflicts := set(spec.added_keys) & {*spec.fixed_keys, (spec.across_key or "").removeprefix("optimizer.")}:
        raise UserError(f"{min(conflicts)} cannot be both tuned and held fixed")


def _validate_overrides(spec: ComparisonSpec) -> None:
    texts = [*spec.overrides, *(text for arm in spec.arms for text in arm.overrides)]
    for override in OverridesParser.create().parse_overrides(texts):
        if override.is_sweep_override():
            raise UserError(f"{override.input_line} lists several values. To compare at each, use --across")
    keys = {*map(get_override_key, texts), spec.across_key or ""}
    if conflicts := keys & {*RESERVED_KEYS, "tuned"}:
        raise UserError(f"the comparison sets {min(conflicts)} itself")
    if "continue_from" in keys:
        raise UserError("continue_from would give every seed the same run to start from. init_from takes its weights")
    if "optimizer" in {*map(get_override_key, spec.overrides), spec.across_key}:
        raise UserError("name the optimizers to compare without optimizer=, or give each an --entry")
    if spec.horizons and (conflicts := keys & set(LENGTH_KEYS)):
        raise UserError(f"--horizons gives the lengths, so leave out {min(conflicts)}")
    if key := next(filter(_is_workload_key, spec.added_keys), None):
        raise UserError(f"--tune cannot search {key}, which all entries must share. See --across")
    for arm in spec.arms:
        arm_keys = list(map(get_override_key, arm.overrides))
        if "optimizer" not in arm_keys:
            raise UserError(f"--entry {arm.label} must name its optimizer, as in optimizer=adamw")
        if key := next(filter(_is_workload_key, arm_keys), None):
            raise UserError(f"--entry {arm.label} sets {key}, which all entries must share. See --across")
        if spec.across_key in arm_keys:
            raise UserError(f"--entry {arm.label} sets {spec.across_key}, and so does --across")


def _is_workload_key(key: str) -> bool:
    return key in LENGTH_KEYS or key == "train.batch_size" or key.partition(".")[0] in WORKLOAD_KEYS
