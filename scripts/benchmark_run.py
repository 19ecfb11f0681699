"""Time complete runs against a plain eager float32 loop over the same model with a peer optimizer.

python -m scripts.benchmark_run optimizer=foam
python -m scripts.benchmark_run dataset=fashion_mnist dataset.path=DIR
"""

import argparse
import contextlib
import io
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from optimizers import route
from optimizers.engine.layout import Layout
from runner.data.loader import RawBatchSource
from runner.data.pytree import to_device
from runner.launch.compose import compose_config
from runner.runs import records
from runner.system.device import Hardware
from runner.train import job, loop
from runner.train.objective import Objective
from runner.train.recorder import Recorder
from runner.train.trainer import Trainer
from scripts.benchmark_step import PEERS_BY_FAMILY, OptimizerFactory
from scripts.measure import OperationProfiler, describe_device, format_table, measure_peak_flops, measure_seconds
from scripts.workload import build_single_rank_experiment, iter_batches

# The functions that a run calls outside its step, as (owner, attribute), by the activity that they are reported as.
TIMED_FUNCTIONS: dict[str, list[tuple[Any, str]]] = {
    "loading": [(RawBatchSource, "__getitem__")],
    "logging": [(loop, "_log_if_due"), (Recorder, "log_factors")],
    "evaluating": [(loop, "evaluate_model")],
    "saving": [(loop, "save_if_finite")],
    "resuming": [(job, "resume_from_checkpoint")],
}


def time_plain_loop(overrides: list[str], peer: OptimizerFactory) -> float:
    """Return the seconds of training, with all batches loaded in advance."""
    experiment = build_single_rank_experiment(compose_config([*overrides, "precision=fp32"]))
    device = experiment.hardware.device
    model, groups = Objective(experiment.model, experiment.task), route(experiment.model)
    hidden, others = ([p for g in groups if g["matrix"] == matrix for p in g["params"]] for matrix in (True, False))
    matrices = [p.detach().view(Layout().get_matrix_shape(p.shape)).requires_grad_() for p in hidden]  # peers need 2-D
    optimizers = [peer(matrices), torch.optim.AdamW(others)]
    batches = list(islice(iter_batches(experiment), experiment.config.train.steps))

    def run_steps() -> None:
        for batch in batches:
            model.zero_grad()
            model(to_device(batch, device, torch.float32)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for matrix, p in zip(matrices, hidden, strict=True):
                matrix.grad = p.grad.view_as(matrix)
            for optimizer in optimizers:
                optimizer.step()

    return measure_seconds(run_steps, device)


def time_runner(overrides: list[str]) -> dict[str, float]:
    """Return the seconds by activity, for a run with offline W&B that is stopped after one step and then resumed."""
    seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def add_time(name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds[name] += time.perf_counter() - start

    with tempfile.TemporaryDirectory() as output, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        arguments = [*overrides, "wandb.mode=offline", f"output={output}"]
        job.run_job(compose_config([*arguments, "train.max_minutes=1e-9"]), None)
        for name, functions in TIMED_FUNCTIONS.items():
            for owner, attribute in functions:
                stack.enter_context(patch.object(owner, attribute, add_time(name)(getattr(owner, attribute))))
        summary = records.read_summary(job.run_job(compose_config(arguments), None).run_directory)
    seconds["logging"] -= seconds["evaluating"]  # evaluation is called within logging
    seconds["bare steps"] = summary["time/train"] - seconds["loading"]
    return dict(seconds)


def measure_scratch_fraction(overrides: list[str]) -> float:
    """Return the peak temporary memory of a step, as a fraction of the weights. Two of the steps are checks."""
    experiment = build_single_rank_experiment(compose_config(overrides))
    for p in experiment.model.parameters():
        p.grad = 1e-3 * torch.randn_like(p)
    for group in experiment.optimizer.param_groups:
        group["check_every"] = 2
    experiment.optimizer.step()
    with OperationProfiler() as profiler:
        for _ in range(3):
            experiment.optimizer.step()
    return profiler.peak_bytes / sum(p.nbytes for p in experiment.model.parameters())


def profile_steps(overrides: list[str], step_seconds: float) -> dict[str, float]:
    """For the second half of a CPU run, return the percentage of time by kind of operation, and of peak FLOP/s."""
    experiment = build_single_rank_experiment(compose_config(overrides))
    trainer, batches, profiler = Trainer(experiment), iter_batches(experiment), OperationProfiler()
    train = experiment.config.train
    first_profiled_step = train.steps // 2
    for step in range(train.steps):
        with profiler if step >= first_profiled_step else contextlib.nullcontext():
            trainer.take_step(batches)
    peak_flops = measure_peak_flops(trainer.hardware.device)
    fractions = profiler.compute_time_fractions(peak_flops)
    ideal_step_seconds = profiler.compute_ideal_seconds(peak_flops) / (train.steps - first_profiled_step)
    fractions["step, of peak"] = ideal_step_seconds / step_seconds
    return {f"{name} %": 100 * fraction for name, fraction in fractions.items()}


def time_start_up(overrides: list[str]) -> float:
    """Return the seconds from the start of a new process until its first step is logged."""
    with tempfile.TemporaryDirectory() as output:
        start = time.perf_counter()
        command = [sys.executable, "-m", "runner", *overrides, "train.log_every=1", f"output={output}"]
        command.append("diagnostics.initial_loss=false")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(Path(output).glob(f"*/{records.METRICS}")):
                time.sleep(0.02)
            elapsed = time.perf_counter() - start
            process.terminate()
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="as for python -m runner")
    parser.add_argument("--peer", metavar="MODULE:CALLABLE", help="makes an optimizer from a list of matrices")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", action="store_true", help="measure only the optimizer's scratch memory")
    options = parser.parse_intermixed_args()
    if options.scratch:
        print(f"A step's scratch memory is {measure_scratch_fraction(options.overrides):.0%} of the weights.")
        return
    overrides = ["train.steps=100", *options.overrides]
    config = compose_config(overrides)
    ((name, peer),) = PEERS_BY_FAMILY["shampoo" if "grafting" in config.optimizer else "muon"].items()
    if options.peer:
        name, peer = options.peer, pkgutil.resolve_name(options.peer)

    samples = defaultdict(list)
    for _ in range(options.rounds):
        seconds = time_runner(overrides)
        seconds["plain loop"] = time_plain_loop(overrides, peer)
        seconds["start-up"] = time_start_up(overrides)
        overhead = seconds["loading"] + seconds["logging"]
        samples["speed-up"].append(seconds["plain loop"] / (seconds["bare steps"] + overhead))
        samples["overhead %"].append(100 * overhead / seconds["bare steps"])
        for activity, value in seconds.items():
            samples[f"{activity} s"].append(value)
    device = Hardware.from_names(config.device, config.precision).device
    print(
        f"{describe_device(device)}. {config.train.steps} steps against {name}; medians of {options.rounds} rounds.\n"
    )
    results = {label: median(values) for label, values in samples.items()}
    if device.type == "cpu":
        results |= profile_steps(overrides, results["bare steps s"] / config.train.steps)
    print(format_table([{label: f"{value:.2f}" for label, value in results.items()}]))


if __name__ == "__main__":
    main()
