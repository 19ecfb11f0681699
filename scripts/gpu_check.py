"""Run the optimizer checks, the GPU-marked tests and the timings on a GPU, and write the results to one file.

python -m scripts.gpu_check                      needs the test dependencies
python -m scripts.gpu_check --optimizers-only    needs only torch
python -m scripts.gpu_check --cpu                a small dry run without a GPU
"""

import argparse
import copy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optimizers import FOAM, SFNorMuon
from scripts import benchmark_step
from scripts.measure import describe_device, format_table

SHAPES = [(384, 320), (320, 640), (96, 96), (96,)]
STEP_COUNT, RESUME_STEP, SYNC_FREE_STEP = 24, 10, 22  # FOAM's check is at step 20
TEST_TIMEOUT_SECONDS = 300


def train_weights(optimizer_class: Any, device: str, dtype: torch.dtype, resume: bool = False) -> Tensor:
    """Return the flattened weights after training from zero. On a GPU, a synchronization in `SYNC_FREE_STEP` raises."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.zeros(shape, device=device, dtype=dtype, requires_grad=True) for shape in SHAPES]
    create_optimizer = partial(optimizer_class, params, compile=device == "cuda" and dtype == torch.float64)
    optimizer = create_optimizer()
    for step in range(1, STEP_COUNT + 1):
        for p in params:
            p.grad = (1e-3 * torch.randn(p.shape, generator=generator)).to(p)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error" if step == SYNC_FREE_STEP else "default")
        optimizer.step()
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
        if resume and step == RESUME_STEP:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), create_optimizer()
            optimizer.load_state_dict(state)
    return torch.nn.utils.parameters_to_vector(params).detach().cpu().double()


def check_optimizers(device: str) -> list[dict[str, Any]]:
    rows = []
    for optimizer_class in (SFNorMuon, FOAM):
        cpu_weights = train_weights(optimizer_class, "cpu", torch.float64)
        float64_weights = train_weights(optimizer_class, device, torch.float64)
        float32_weights = train_weights(optimizer_class, device, torch.float32)
        resumed_weights = train_weights(optimizer_class, device, torch.float32, resume=True)
        for name, actual, expected, limit in [
            ("float64 (compiled on a GPU), against the CPU", float64_weights, cpu_weights, 1e-6),
            ("default precision, against float64", float32_weights, cpu_weights, 0.05),
            ("resumed, against uninterrupted", resumed_weights, float32_weights, 1e-6),
        ]:
            error = ((actual - expected).norm() / expected.norm()).item()
            row = {"optimizer": optimizer_class.__name__, "check": name, "error": f"{error:.1e}", "limit": limit}
            rows.append(row | {"passed": error <= limit})
    return rows


def run_tests(process_count: int) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--numprocesses={process_count}", "--tb=short"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=TEST_TIMEOUT_SECONDS, cwd=Path(__file__).parents[1]
        )
    except subprocess.TimeoutExpired:
        return False, f"not finished after {TEST_TIMEOUT_SECONDS} s"
    return result.returncode == 0, (result.stdout + result.stderr).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--optimizers-only", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU. --cpu makes a dry run without one")
    device, start_time = "cpu" if options.cpu else "cuda", time.monotonic()

    with options.output.open("w", buffering=1, encoding="utf-8") as file:  # line-buffered, to survive a crash
        torch.set_float32_matmul_precision("high")  # as many training loops do; the optimizers must not be affected
        checks = check_optimizers(device)
        torch.set_float32_matmul_precision("highest")
        passed = all(row["passed"] for row in checks)
        print(f"# {describe_device(torch.device(device))}\n\n{format_table(checks)}", file=file)
        if not options.optimizers_only:
            from scripts.gpu_training import measure_loader_fraction, time_training_steps  # imports the runner

            tests_passed, log = run_tests(0 if options.cpu else 4)
            passed &= tests_passed
            print(f"\n## Tests\n\n```\n{log}\n```", file=file)
            print(f"\n## A training step\n\n{format_table(time_training_steps(options.cpu))}", file=file)
            print(f"\n## Time spent loading data\n\n{format_table([measure_loader_fraction(options.cpu)])}", file=file)
        shapes = ["32"] if options.cpu else ["gpt_125m", "vit_s16"]
        step_tables = benchmark_step.main(
            ["--device", device, "--windows", "1" if options.cpu else "3", "--shapes", *shapes]
        )
        verdict = f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - start_time:.0f} s."
        print(f"\n## Steps\n\n{step_tables}\n\n{verdict}", file=file)
    print(f"\n{verdict} See {options.output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
