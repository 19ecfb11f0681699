"""From a specification to a result: a check of each arm, the tuning, and the final runs on fresh seeds."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from runner.compare.progress import Progress
from runner.compare.specification import Arm, ComparisonSpec
from runner.config import LENGTH_KEYS
from runner.errors import UserError
from runner.launch.overrides import deduplicate_overrides
from runner.report.result import ArmResult, ComparisonResult, RunRecord, SearchResult
from runner.report.values import Values, group_by
from runner.runs import records, summaries
from runner.runs.records import RunSummary
from runner.system.files import compute_digest
from runner.system.process import count_available_cores
from runner.tuning.branches import BranchingLauncher, link_chains
from runner.tuning.finished_runs import EDIT_MESSAGE
from runner.tuning.job import TuningJob
from runner.tuning.launcher import LaunchConfig, Launcher, NumericalFailure, format_path_override
from runner.tuning.search_space import compose_values, format_overrides, qualify_key
from runner.tuning.trials import delete_weights, run_trial, tune_space

MAX_DEFAULT_JOBS = 4  # each search is sequential, so further cores do more good as threads
DIVERGENCE_FACTOR = 4  # a loss that exceeds the untrained model's by this multiple of it has diverged
CHECK_OVERRIDES = [
    *(f"train.{key}=null" for key in LENGTH_KEYS),
    "train.steps=0",
    "curves=false",
    "wandb.mode=disabled",
]


def run_comparison(spec: ComparisonSpec, output: Path, launch_config: LaunchConfig) -> ComparisonResult:
    """`output` gets each command's own output, and should lie above the directories of `spec`."""
    check_launcher = Launcher(output, launch_config)
    cases = [(arm, value) for value in spec.values for arm in spec.arms]
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".check-", dir=output) as temp_directory:
        commands = [_build_check_overrides(spec, *case, Path(temp_directory)) for case in cases]
        check_directories = check_launcher.map_jobs(partial(check_launcher.run_command, wandb_group="check"), commands)
        checks = [records.read_summary(directory) for (directory,) in check_directories]
    jobs = [job for case, check in zip(cases, checks, strict=True) for job in _build_jobs(spec, *case, check)]
    if spec.cold_start and not launch_config.threads:
        launch_config = _choose_parallelism(launch_config, checks[0]["provenance"]["hardware"]["device"] == "cuda")
    launcher = Launcher(output, launch_config, check_launcher.input_validator)
    progress = Progress(spec, jobs, launcher.job_count, output)

    chains = link_chains(jobs)
    searches = _run_searches(spec, [chain for chain in chains if spec.is_tuned(chain[0])], launcher, progress)
    # The first job that is tuned for an arm and horizon is the source of the settings that other values keep.
    sources = {(job.label, *job.horizons): job for job in reversed(jobs) if job in searches}
    source_searches = {job: searches[sources[job.label, *job.horizons]] for job in jobs}
    searches = source_searches | searches
    chosen = {job: search.chosen for job, search in searches.items()}
    transferred = {job: search.chosen for job, search in source_searches.items() if search.chosen != chosen[job]}
    runs = _run_seeds(spec, chains, chosen, launcher, progress, is_transfer=False)
    transfer_runs = _run_seeds(spec, chains, transferred, launcher, progress, is_transfer=True)
    _validate_configs_unchanged(jobs, spec.config_dir)
    arms = [
        arm
        for job in jobs
        for arm in _build_arm_results(job, searches[job], spec.tuned_value, runs[job], transfer_runs.get(job, []))
    ]
    return ComparisonResult(across=spec.across_key, arms=arms)


def _run_searches(
    spec: ComparisonSpec, chains: list[list[TuningJob]], launcher: Launcher, progress: Progress
) -> dict[TuningJob, SearchResult]:
    branching_launcher = BranchingLauncher(launcher)

    def tune_job(job: TuningJob) -> SearchResult:
        report = partial(progress.report_run, job)
        run = partial(run_trial, job, launcher=branching_launcher, output=spec.trial_directory, report=report)
        search = tune_space(job.space, run, spec.max_trials, bracket=spec.cold_start)
        branching_launcher.delete_unused_checkpoints(job)
        return search

    by_chain = launcher.map_jobs(lambda chain: {job: tune_job(job) for job in chain}, chains)
    progress.finish_tuning()
    return {job: search for searches in by_chain for job, search in searches.items()}


def _run_seeds(
    spec: ComparisonSpec,
    chains: list[list[TuningJob]],
    chosen: dict[TuningJob, Values],
    launcher: Launcher,
    progress: Progress,
    is_transfer: bool,
) -> dict[TuningJob, list[RunRecord]]:
    """Run the jobs in `chosen` seed by seed, so that a drift in the machine's speed affects all the arms alike."""
    branching_launcher, is_timed = BranchingLauncher(launcher), spec.timed and not is_transfer
    directory = spec.trial_directory if is_transfer else spec.final_directory

    def run_seed(job: TuningJob, seed: int, is_chained: bool) -> list[RunRecord]:
        values, wandb_group = chosen[job], None if job.sweep else directory.name
        overrides = build_final_overrides(spec, job, values, seed, directory)
        curve_jobs = [other for other in job.shorter_jobs if chosen.get(other) == values]
        try:
            directories = branching_launcher.run_job(
                job, values, overrides, wandb_group, seed=seed, is_timed=is_timed, curve_jobs=curve_jobs
            )
        except NumericalFailure as failure:  # as in a trial, it counts as divergence
            if not (directories := failure.directories):
                raise
        run_records = [RunRecord.from_directory(path, periodic_only=is_chained) for path in directories]
        for run_directory, record in zip(directories, run_records, strict=True):
            is_carried = is_transfer or not spec.is_tuned(job)
            progress.report_run(job, f"seed={seed}{', not tuned again' if is_carried else ''}", record.summary)
            if is_transfer:
                delete_weights(run_directory)
        return run_records

    def run_chain(task: tuple[int, list[TuningJob]]) -> dict[TuningJob, list[RunRecord]]:
        seed, chain = task
        return {job: run_seed(job, seed, len(chain) > 1) for job in chain if job in chosen}

    tasks = [(seed, chain) for seed in spec.seeds for chain in chains]
    by_task = launcher.map_jobs(run_chain, tasks, sequential=is_timed)
    branching_launcher.delete_unused_checkpoints()
    return {job: [record for by_job in by_task for record in by_job.get(job, [])] for job in chosen}


def build_final_overrides(spec: ComparisonSpec, job: TuningJob, values: Values, seed: int, output: Path) -> list[str]:
    overrides = [*job.overrides, *format_overrides(values), *job.sweep]
    if len(job.horizons) > 1:
        overrides.append(f"train.export_at={job.horizons[:-1]}".replace(" ", ""))
    return deduplicate_overrides([*overrides, f"seed={seed}", format_path_override("output", output)])


def _build_check_overrides(spec: ComparisonSpec, arm: Arm, value: str | None, output: Path) -> list[str]:
    """A check scores the untrained model, so that a mistake shows at once. Only it says if an arm is schedule-free."""
    arm_overrides = spec.build_overrides(arm, value, schedule_free=True)
    overrides = deduplicate_overrides([*arm_overrides, *CHECK_OVERRIDES, format_path_override("output", output)])
    # A key that interpolates train.steps keeps its value, since a plug-in may divide by it.
    values, check_values = (compose_values(each, spec.config_dir) for each in (arm_overrides, overrides))
    pinned = {key: values[key] for key in values if values[key] != check_values[key] and not key.startswith("train.")}
    return [*overrides, *format_overrides(pinned)]


def _build_jobs(spec: ComparisonSpec, arm: Arm, value: str | None, check: RunSummary) -> list[TuningJob]:
    jobs, untrained_loss = spec.build_jobs(arm, value, check["schedule_free"]), summaries.get_final_loss(check)
    for job in jobs:
        job.divergence_threshold = untrained_loss + DIVERGENCE_FACTOR * abs(untrained_loss)
        job.input_digest = compute_digest([job.config_values, check["settings"], check["provenance"]["fingerprints"]])
    return jobs


def _choose_parallelism(config: LaunchConfig, on_gpu: bool) -> LaunchConfig:
    """The threads do not follow `config.jobs`, so that neither do the losses and the times."""
    if on_gpu:
        return config
    default_jobs = max(1, min(MAX_DEFAULT_JOBS, count_available_cores() // config.ranks))
    return replace(
        config,
        jobs=config.jobs or default_jobs,
        threads=max(1, count_available_cores() // config.ranks // default_jobs),
    )


def _validate_configs_unchanged(jobs: list[TuningJob], config_dir: Path | None) -> None:
    """Each run reads the YAML files anew, so an edit would mix two settings in one mean."""
    for job in jobs:
        before, after = job.config_values, compose_values(job.overrides, config_dir)
        if keys := [key for key in before | after if before.get(key) != after.get(key)]:
            raise UserError(f"{qualify_key(keys[0])} of {job.label} {EDIT_MESSAGE}")


def _build_arm_results(
    job: TuningJob, search: SearchResult, tuned_at: str | None, runs: list[RunRecord], transfer_runs: list[RunRecord]
) -> list[ArmResult]:
    """One for each length of `runs`, which has several if the job's sweep changes the number of steps."""
    return [
        ArmResult(
            label=job.label,
            value=job.value,
            horizons=job.horizons or [record.steps for record in same_length_runs[:1]],
            metric=job.metric,
            divergence_threshold=job.divergence_threshold,
            search=search,
            tuned_at=tuned_at,
            tuning_steps=job.trained_steps,
            runs=same_length_runs,
            transfer_runs=transfer_runs,
        )
        for same_length_runs in group_by(runs, lambda record: record.steps) or [[]]
    ]
