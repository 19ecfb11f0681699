"""`python -m runner`: runs each job that Hydra composes, and turns errors into a message and an exit status."""

__lazy_modules__ = ["runner.train.job"]  # --help and a misspelt key do not wait for torch

import os
import signal
import sys
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config import Config, parse_config
from runner.errors import JobExit, UserError
from runner.launch.hydra_main import run_hydra_main
from runner.launch.messages import CONFIG_ERRORS, describe_config_error, print_error, reject_hyphenated_overrides
from runner.launch.overrides import normalize_overrides
from runner.launch.sweep import SweepJob, finish_sweep
from runner.runs.redaction import SecretRedactor
from runner.system import process, signals
from runner.train.job import run_job


def main() -> None:
    process.enable_hydra_exceptions()
    status = 0
    try:
        reject_hyphenated_overrides(sys.argv[1:])
        sys.argv[1:] = normalize_overrides(sys.argv[1:])  # hydra.main takes its arguments only from sys.argv
        run_hydra_main(_run_hydra_job)
    except JobExit as job_exit:
        status = job_exit.args[0]
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except (UserError, *CONFIG_ERRORS) as error:
        print_error(UserError(describe_config_error(error)), SecretRedactor())
        status = 1
    except RuntimeError as error:
        if type(error).__name__ != "UncompletedJobError":  # submitit's, which need not be installed
            raise
        reason = str(error).strip().splitlines()[0]
        message = f"a job was cancelled or killed. Repeat the command to resume it.\n{reason}"
        print_error(UserError(message), SecretRedactor())
        status = 1
    sys.exit(finish_sweep() or status)


def _run_hydra_job(job_config: DictConfig) -> float:
    hydra_config = HydraConfig.get()
    for source in hydra_config.runtime.config_sources:
        if source.provider == "command-line":  # --config-dir
            process.add_import_path(source.path)
    return run_composed_job(job_config, hydra_config, SweepJob.from_hydra_config(hydra_config))


def run_composed_job(job_config: DictConfig, hydra_config: Any, sweep_job: SweepJob | None) -> float:
    """Train one run, and return its validation loss for a sweeper to minimize."""
    redactor = SecretRedactor()
    try:
        redactor = SecretRedactor.from_config(job_config)
        return _train_run(parse_config(job_config, hydra_config, redactor), sweep_job)
    except JobExit as job_exit:
        status = job_exit.args[0]
        if sweep_job:
            sweep_job.stop_sweep(status)
    except Exception as error:
        status = 1
        if isinstance(error, OmegaConfBaseException | OSError):
            error = UserError(describe_config_error(error))
        print_error(error, redactor)  # Hydra would report it only at the end of the sweep
        if sweep_job:
            exception_name = "" if isinstance(error, UserError) else type(error).__name__
            with suppress(OSError):  # on a full disk, the error above is the one to report
                sweep_job.write_result(error=redactor.redact_text(str(error)) or exception_name, crash=exception_name)
    if sweep_job and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        raise JobExit(status)
    sys.exit(finish_sweep() or status)  # also ends a sweep under torchrun: the other ranks cannot reach the next job


def _train_run(config: Config, sweep_job: SweepJob | None) -> float:
    process.import_and_freeze_gc("torch._dynamo", "runner.train.job")  # every torch optimizer imports the first
    _exit_if_sweep_stopped(sweep_job)
    result = run_job(config, sweep_job)
    if sweep_job:
        note = "(other code)" if result.has_other_code else ""
        sweep_job.write_result(note=note)
    for number in result.signals:
        signals.forward_signal(number)  # returns only if the launcher's handler does not end the job
    if not result.is_interrupted:
        return result.loss
    _exit_if_sweep_stopped(sweep_job)
    signals.wait_for_requeue()


def _exit_if_sweep_stopped(sweep_job: SweepJob | None) -> None:
    if sweep_job and (status := sweep_job.get_stop_status()):
        raise JobExit(status)
