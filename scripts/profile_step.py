"""Profile a training step: its time and memory, the optimizer's time, and the slowest operations.

python -m scripts.profile_step optimizer=foam
python -m scripts.profile_step --gpt-125m compile=true
"""

import argparse
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch
from torch.autograd import DeviceType

from runner.launch.compose import compose_config
from runner.system.process import isolate_torch_settings
from runner.train.trainer import Trainer
from scripts.measure import describe_device, format_table
from scripts.workload import build_single_rank_experiment, iter_batches

# One micro-batch of the SF-NorMuon paper's run, on the built-in corpus.
GPT_125M = ["model=gpt_125m", "+model.vocab_size=50257", "dataset.context=1024", "train.batch_size=16"]
WINDOW_STEPS = 20  # each window has one of FOAM's checks


def profile_training_step(overrides: list[str], window_count: int, max_operations: int) -> tuple[dict[str, Any], str]:
    """Return a step's metrics, averaged after a warm-up window, and tables of its slowest operations."""
    config = compose_config([f"train.steps={(window_count + 2) * WINDOW_STEPS}", *overrides])
    with isolate_torch_settings(config.precision, config.compile):
        experiment = build_single_rank_experiment(config)
        trainer, hardware = Trainer(experiment), experiment.hardware
        batches = cycle(list(islice(iter_batches(experiment), WINDOW_STEPS)))

        def run_steps(step_count: int) -> dict[str, Any]:
            for _ in range(step_count):
                trainer.take_step(batches)
            return trainer.get_metrics()

        before, after = run_steps(WINDOW_STEPS), run_steps(window_count * WINDOW_STEPS)
        step_seconds, optimizer_seconds = (
            (after[key] - before[key]) / window_count / WINDOW_STEPS for key in ("time/train", "time/optimizer")
        )
        step_operations = profile_operations(lambda: trainer.take_step(batches), hardware.on_gpu)
        optimizer_operations = profile_operations(trainer.optimizer.step, hardware.on_gpu)
    metrics = {
        "optimizer": config.names.optimizer,
        "step ms": f"{1e3 * step_seconds:.1f}",
        "optimizer ms": f"{1e3 * optimizer_seconds:.1f}",
        "optimizer operations between checks": sum(count for _, count, _ in optimizer_operations),
        "their ms": f"{sum(ms for _, _, ms in optimizer_operations):.1f}",
        "examples per second": f"{config.train.batch_size / step_seconds:,.0f}",
        "peak GB": f"{after['memory/peak_mb'] / 1e3:.1f}" if hardware.on_gpu else "",
    }
    sections = [describe_device(hardware.device)]
    for title, operations in (("A training step", step_operations), ("The optimizer's step", optimizer_operations)):
        rows = [{"operation": name[:90], "calls": count, "ms": f"{ms:.2f}"} for name, count, ms in operations]
        if slowest_rows := rows[:max_operations]:
            sections += [title, format_table(slowest_rows)]
    return metrics, "\n\n".join(sections)


def profile_operations(action: Callable[[], Any], on_gpu: bool) -> list[tuple[str, int, float]]:
    """Return the name, call count and milliseconds of each GPU kernel, or of each CPU operation, slowest first."""
    with torch.profiler.profile(acc_events=True) as profiler:
        action()
        if on_gpu:
            torch.cuda.synchronize()
    operations = [
        (event.key, event.count, (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation
    ]
    return sorted(operations, key=lambda operation: -operation[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="as for python -m runner")
    parser.add_argument("--gpt-125m", action="store_true", help=f"start from {' '.join(GPT_125M)}")
    parser.add_argument("--windows", type=int, default=2, help=f"windows of {WINDOW_STEPS} steps to time")
    parser.add_argument("--longest", type=int, default=12, help="operations to list")
    options = parser.parse_intermixed_args()
    overrides = [*GPT_125M, *options.overrides] if options.gpt_125m else options.overrides
    metrics, details = profile_training_step(overrides, options.windows, options.longest)
    print(f"{details}\n\n{format_table([metrics])}")


if __name__ == "__main__":
    main()
