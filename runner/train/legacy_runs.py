"""Builds the experiment with the legacy dataset values of the run that is resumed, loaded or continued."""

import gc
from functools import partial
from pathlib import Path
from typing import NamedTuple

from runner.config import Config
from runner.errors import UserError
from runner.runs import records, summaries, weights
from runner.runs.identity import Identity
from runner.runs.legacy_keys import get_default_keys, get_legacy_values
from runner.runs.loading import read_config
from runner.runs.parents import Parent, build_missing_error, find_parents
from runner.runs.records import Settings
from runner.runs.run_directories import find_legacy_runs, get_resumable_step
from runner.system.device import Hardware
from runner.system.ranks import World
from runner.train.continue_from import validate_choices
from runner.train.experiment import Experiment, build_experiment, is_fsdp_enabled


class LegacyParent(NamedTuple):
    """The run that `init_from` or `continue_from` names, if it read its data with legacy values."""

    values: Settings
    data_fingerprint: str
    data_path: str | None


def build_resumable_experiment(
    config: Config, hardware: Hardware, world: World
) -> tuple[Experiment, Identity, list[str]]:
    """Return the experiment, its identity, and notices for the console."""
    defaults = {name: key.default for name, key in get_default_keys(config.dataset).items()}
    if defaults.keys() - config.dataset.keys():  # in a recorded config, a missing key implies its legacy value
        config = config.with_value("dataset", defaults)
    if not config.continue_from:
        return _build_for_parent(config, hardware, world, None)
    output_directory = Path(config.output).expanduser()
    for parent in find_parents(config.continue_from, output_directory, mmap=is_fsdp_enabled(config, world.size)):
        validate_choices(config, parent)
        experiment, identity, notices = _build_for_parent(config, hardware, world, parent)
        get_step = partial(get_resumable_step, output_directory, identity)
        if parent.summary or world.run_on_rank0_and_broadcast(get_step) >= 0:
            return experiment, identity, notices
        del experiment
        gc.collect()
    raise build_missing_error(parent.checkpoint_path)


def _build_for_parent(
    config: Config, hardware: Hardware, world: World, parent: Parent | None
) -> tuple[Experiment, Identity, list[str]]:
    if not (legacy := world.run_on_rank0_and_broadcast(partial(_read_legacy_parent, config, parent))):
        return _build_for_existing_runs(config, hardware, world, parent)
    key = "continue_from" if parent else "init_from"

    # The parent's special tokens always apply, since its weights depend on them. Its split applies to the same images.
    experiment = build_experiment(config.with_value("dataset", legacy.values), hardware, world, parent)
    legacy_fingerprint = experiment.data.fingerprint
    if "split_by" not in legacy.values or legacy_fingerprint == legacy.data_fingerprint:
        notice = f"{key}: reading the data with {_format_overrides(legacy.values)}, as that run did."
        return experiment, experiment.compute_identity(), [notice]
    del experiment
    gc.collect()
    experiment, identity, notices = _build_for_existing_runs(config, hardware, world, parent)
    if legacy.data_path == config.dataset["path"] and identity.data_fingerprint != legacy_fingerprint:
        raise UserError(
            f"{key}={getattr(config, key)} was split by index, and the images in {legacy.data_path} have changed, so"
            " validation would score images that it was trained on. Give dataset.val_path, or accept that with"
            " dataset.split_by=content"
        )
    return experiment, identity, notices


def _build_for_existing_runs(
    config: Config, hardware: Hardware, world: World, parent: Parent | None
) -> tuple[Experiment, Identity, list[str]]:
    """Only a build gives the data fingerprint and the resolved settings, so each run's legacy values are tried in turn.

    They are kept if they lead to a run that has trained for more steps than any run under `config` itself.
    """
    output_directory = Path(config.output).expanduser()
    experiment = build_experiment(config, hardware, world, parent)
    identity = experiment.compute_identity()
    runs = world.run_on_rank0_and_broadcast(partial(find_legacy_runs, output_directory, identity, config.dataset))
    if not runs:
        return experiment, identity, []
    current_step = world.run_on_rank0_and_broadcast(partial(get_resumable_step, output_directory, identity))
    if config.resume != "always":
        notices = [
            f"Starting anew: {run.directory} was made with {_format_overrides(run.values)}."
            " resume=always uses it, if its data are otherwise the same."
            for run in runs
            if run.is_compatible and current_step < 0
        ]
        return experiment, identity, notices[-1:]

    candidates = {_format_overrides(run.values): run.values for run in runs}
    for values in [*candidates.values(), {}]:
        del experiment
        gc.collect()  # free the model and the optimizer's state before the next are allocated
        experiment = build_experiment(config.with_value("dataset", values), hardware, world, parent)
        identity = experiment.compute_identity()
        step = world.run_on_rank0_and_broadcast(partial(get_resumable_step, output_directory, identity))
        if values and step > current_step:
            notice = f"resume=always: reading the data with {_format_overrides(values)}, as the existing run did."
            return experiment, identity, [notice]
    return experiment, identity, []


def _read_legacy_parent(config: Config, parent: Parent | None) -> LegacyParent | None:
    if not (parent or config.init_from) or not get_default_keys(config.dataset):
        return None
    directory = parent.directory if parent else weights.resolve_weights_path(str(config.init_from)).parent
    if not all((directory / name).is_file() for name in (records.CONFIG, records.SUMMARY)):
        return None
    recorded = read_config(directory)["dataset"]
    if not (values := get_legacy_values(recorded, config.dataset)):
        return None
    summary = records.read_summary(directory)
    if summary["format"] > 2 and not get_legacy_values(recorded, {"_target_": recorded["_target_"]}):
        return None  # its data set, such as a mixture, does not take these keys
    return LegacyParent(values, summaries.get_data_fingerprint(summary), recorded.get("path"))


def _format_overrides(values: Settings) -> str:
    return " ".join(f"dataset.{name}={value}" for name, value in values.items())
