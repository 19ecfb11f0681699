"""Print every headline figure of docs/speed.md and docs/gpus.md that this machine can measure.

    python -m scripts.benchmark
    python -m scripts.benchmark --peer muon:MODULE:CALLABLE --peer shampoo:MODULE:CALLABLE --peer gpt:MODULE:CALLABLE

A `muon` or `shampoo` peer makes an optimizer from a list of matrices. A `gpt` peer takes no argument, and returns a
function that trains its 125M GPT for one step on int64 inputs and targets, each of shape (512, 1024) on the GPU.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import torch

from optimizers import FOAM, SFNorMuon, Shampoo
from runner.launch.compose import compose_config
from runner.launch.overrides import quote_value
from runner.system.process import isolate_torch_settings
from runner.train.trainer import Trainer
from scripts import benchmark_step
from scripts.benchmark_run import time_plain_loop
from scripts.benchmark_step import WINDOW_STEPS, Peers
from scripts.measure import count_host_reads, describe_device, list_uncompiled_operations, measure_seconds
from scripts.profile_step import GPT_125M
from scripts.workload import build_single_rank_experiment, iter_batches

Rows = Iterator[tuple[str, str]]  # a measure and its result

GPT_STEP = [*GPT_125M, "train.batch_size=512", "train.micro_batch_size=64", "compile=true"]
GPT_STEP_COUNT = 5
CONCURRENT_RUN_COUNTS = (1, 4, 8)
RUNS_PER_PROCESS = 3


def count_uncompiled_operations(options: argparse.Namespace, peers: Peers) -> Rows:
    for optimizer_class in (SFNorMuon, FOAM):
        optimizer = _start_optimizer(optimizer_class, options.device, WINDOW_STEPS + 3, compile=True)
        operations = Counter(list_uncompiled_operations(optimizer.step))
        result = ", ".join(f"{count} {name}" for name, count in operations.items())
        yield f"{optimizer_class.__name__}: operations outside compiled code, between checks", result


def count_refresh_calls(options: argparse.Namespace, peers: Peers) -> Rows:
    for optimizer_class in (FOAM, Shampoo):
        optimizer = _start_optimizer(optimizer_class, options.device, 2 * WINDOW_STEPS - 1)
        refresh_count = -sum(factor.refreshes for factor in optimizer.factor_stats())
        eigh_count, read_count = count_host_reads(optimizer.step)
        refresh_count += sum(factor.refreshes for factor in optimizer.factor_stats())
        measure = f"{optimizer_class.__name__}: a check that refreshes {refresh_count} factors of one stack"
        yield measure, f"{eigh_count} `eigh` calls, {read_count} host reads"


def _start_optimizer(optimizer_class: Any, device: torch.device, step_count: int, **options: Any) -> Any:
    """Return an optimizer of one stack after `step_count` steps, with gradients that make its factors stale."""
    params = [torch.zeros(192, 192, device=device, requires_grad=True) for _ in range(8)]
    optimizer = optimizer_class(params, **options)
    for step in range(step_count + 1):
        for p in params:
            p.grad = torch.randn_like(p) * 1.2**step
        if step < step_count:
            optimizer.step()
    return optimizer


def time_muon_steps(options: argparse.Namespace, peers: Peers) -> Rows:
    for width in options.widths:
        yield from _time_steps(SFNorMuon, width, options.device, peers["muon"], "random")


def time_foam_steps(options: argparse.Namespace, peers: Peers) -> Rows:
    for width in options.widths:
        yield from _time_steps(FOAM, width, options.device, peers["shampoo"], "training")


def _time_steps(optimizer_class: Any, width: str, device: torch.device, peers: dict[str, Any], source: str) -> Rows:
    ours = benchmark_step.add_traced_variants({optimizer_class.__name__: optimizer_class}, device)
    gradients = benchmark_step.generate_gradients(source, width, device)
    seconds, _ = benchmark_step.time_windows(ours | peers, gradients, window_count=3)
    means = {name: sum(windows) / len(windows) for name, windows in seconds.items()}  # so refreshes count in full
    peer = min(peers, key=means.__getitem__)
    for name in ours:
        result = f"{means[peer] / means[name]:.2f} ({1e3 * means[name]:.2f} ms against {1e3 * means[peer]:.2f})"
        yield f"{name}: speed-up over {peer} at width {width}", result


def time_gpt_steps(options: argparse.Namespace, peers: Peers) -> Rows:
    measure = "the 125M GPT: tokens a second"
    if options.device.type != "cuda":
        yield measure, "not measured: it needs a GPU"
        return
    config = compose_config([*GPT_STEP, f"device={options.device}"])
    with isolate_torch_settings(config.precision, config.compile):
        trainer = Trainer(build_single_rank_experiment(config))
        batch = next(iter_batches(trainer.experiment))
        seconds = _time_repeated_calls(lambda: trainer.take_step(repeat(batch)), options.device)
    yield measure, f"{batch.inputs.numel() / seconds:,.0f}"
    inputs, targets = (tensor.to(options.device, torch.int64) for tensor in batch)
    for name, build_step in peers["gpt"].items():
        peer_seconds = _time_repeated_calls(build_step(), options.device, inputs, targets)
        yield f"the 125M GPT: speed-up over {name}", f"{peer_seconds / seconds:.2f}"


def _time_repeated_calls(function: Callable[..., Any], device: torch.device, *arguments: Any) -> float:
    """Return the mean seconds of a call, after three that compile."""
    times = (measure_seconds(lambda: function(*arguments), device) for _ in range(3 + GPT_STEP_COUNT))
    return sum(islice(times, 3, None)) / GPT_STEP_COUNT


def time_sweeps(options: argparse.Namespace, peers: Peers) -> Rows:
    """Our time is the commands' wall-clock time. The plain loop's has no start-up, evaluation or files."""
    measure = "a sweep of the default model: runs an hour"
    if options.device.type != "cuda":
        yield measure, "not measured: it needs a GPU"
        return
    gc.collect()
    torch.cuda.empty_cache()  # the sweeps' processes need the memory of the earlier measures
    device = f"device=cuda:{options.device.index or 0}"  # without an index, concurrent commands use different GPUs
    plain_rate = 3600 / min(time_plain_loop([device], peers["muon"]["torch.optim.Muon"]) for _ in range(2))
    yield f"{measure}, a plain eager loop", f"{plain_rate:,.0f}"
    for cuda_graph in ("false", "true"):
        for process_count in CONCURRENT_RUN_COUNTS:
            seconds = _run_sweeps(process_count, [device, f"cuda_graph={cuda_graph}"])
            rate = 3600 * process_count * RUNS_PER_PROCESS / seconds
            label = f"{measure}, cuda_graph={cuda_graph}, {process_count} at once"
            yield label, f"{rate:,.0f} (speed-up {rate / plain_rate:.2f})"


def _run_sweeps(process_count: int, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "runner", "-m", *overrides, f"output={quote_value(output_directory)}"]
        command.append("wandb.mode=disabled")  # by default, a user who is logged in would upload every run
        seeds = (f"seed=range({i * RUNS_PER_PROCESS},{(i + 1) * RUNS_PER_PROCESS})" for i in range(process_count))
        start = time.perf_counter()
        processes = [subprocess.Popen([*command, seed], stdout=subprocess.DEVNULL) for seed in seeds]
        if {process.wait() for process in processes} != {0}:
            sys.exit(f"error: a sweep with {' '.join(overrides)} failed")
        return time.perf_counter() - start


MEASURES = {
    "operations": count_uncompiled_operations,
    "refresh": count_refresh_calls,
    "sf_normuon": time_muon_steps,
    "foam": time_foam_steps,
    "gpt": time_gpt_steps,
    "sweep": time_sweeps,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=list(MEASURES), choices=MEASURES)
    parser.add_argument("--peer", action="append", default=[], metavar="FAMILY:MODULE:CALLABLE")
    parser.add_argument("--widths", nargs="+", help="by default 128, 384 and 768, and on a GPU also 1536")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    options = parser.parse_args(argv)
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device {options.device}, but torch finds no GPU")
    options.widths = options.widths or ["128", "384", "768", *(["1536"] if options.device.type == "cuda" else [])]
    peers = benchmark_step.load_peers(options.peer)
    print(f"{describe_device(options.device)}\n\n| measure | result |\n| --- | --- |")
    for name in options.only:
        torch.manual_seed(0)
        for measure, result in MEASURES[name](options, peers):
            print(f"| {measure} | {result} |", flush=True)


if __name__ == "__main__":
    main()
