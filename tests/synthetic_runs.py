"""Run directories with synthetic losses, in the trainer's format.

`python -m tests.synthetic_runs DIRECTORY` writes 500.
"""

import itertools
import math
import random
import sys
from pathlib import Path

from runner.runs import records

CPU = {"device": "cpu", "name": "Test CPU", "threads": 2, "ranks": 1, "precision": "bf16", "compile": False}


def write_run(
    directory,
    optimizer="adamw",
    *,
    lr=0.01,
    seed=0,
    steps=100,
    loss=None,
    status="finished",
    stop=None,
    schedule=None,
    options=None,
    train=None,
    seconds_per_step=0.1,
    code="c0de",
    data="da7a",
    hardware=None,
    earlier=(),
):
    """`loss` is a function of the step, or a final value that the loss reaches along a straight line from 1 above."""
    is_schedule_free = optimizer.startswith("sf_")
    schedule = schedule or ("constant" if is_schedule_free else "cosine")
    train = {"steps": steps, "batch_size": 8, "micro_batch_size": None, "warmup_steps": 10, "clip": 1.0} | {
        "eval_every": 20,
        "log_every": 10,
        "ema": None,
        "export_at": [],
        **(train or {}),
    }
    options = {"_target_": f"optimizers.{optimizer}", "lr": lr, "betas": [0.9, 0.95], **(options or {})}
    if is_schedule_free:
        options["warmup_steps"] = train["warmup_steps"]
    if loss is None:
        loss = _build_loss_curve(optimizer, options, seed, steps, schedule)
    curve = loss if callable(loss) else lambda step: loss + 1 - step / steps
    stop = steps if stop is None else stop
    has_factors = optimizer.startswith(("foam", "shampoo"))

    rows = []
    for step in range(train["log_every"], stop + 1, train["log_every"]):
        row = {"step": step, "examples": step * train["batch_size"], "tokens": step * train["batch_size"] * 64}
        row |= {"time/train": step * seconds_per_step, "time/optimizer": step * seconds_per_step / 4}
        row["train/loss"] = curve(step) + 0.05
        if step % train["eval_every"] == 0 or step == steps:
            row["val/loss"] = curve(step)
            if is_schedule_free:
                row["val/loss_y"] = curve(step) + 0.1
        if has_factors:
            damping = 1e-9 * (1 + 150 * step / (step + 100) * optimizer.startswith("foam"))
            refresh_rate = (step / 10) ** -0.4 if optimizer.startswith("foam") else 1.0
            row |= {"foam/damping_left": damping, "foam/damping_right": damping / 2}
            row |= {"foam/refreshes": round(refresh_rate * step), "foam/refresh_rate": refresh_rate}
        rows.append(row)
    if status == "diverged" and rows:
        rows[-1] |= {"train/loss": math.nan, "val/loss": math.nan}

    directory.mkdir(parents=True)
    records.write_rows(directory / records.METRICS, rows)
    if has_factors:
        records.write_rows(
            directory / records.FACTORS, _build_factor_records(stop, 0.3 if optimizer.startswith("foam") else 1)
        )
    settings = {
        "names": {"optimizer": optimizer, "model": "gpt_tiny", "dataset": "stdlib"},
        "seed": seed,
        "precision": "auto",
        "optimizer": options,
        "model": {"width": 64},
        "dataset": {"context": 64},
        "schedule": {"name": schedule, "final": 0.0, "decay_share": 0.2},
        "train": train,
    }
    provenance = {
        "versions": {},
        "fingerprints": {"code": code, "data": data, "weights": f"{seed:x}"},
        "hardware": CPU | (hardware or {}),
        "earlier": list(earlier),
    }
    summary = {"status": status, "step": stop, "key": directory.name, "schedule_free": is_schedule_free}
    last_record = rows[-1] if rows else {}
    records.write_summary(directory, last_record | summary | {"settings": settings, "provenance": provenance})
    return directory


def write_grid(root, optimizers, lrs, decays=(0.1,), horizons=(400,), seeds=(0, 1)):
    for name, lr, decay, steps, seed in itertools.product(optimizers, lrs, decays, horizons, seeds):
        divergence = {"status": "diverged", "stop": 50} if lr >= 0.1 and name == "adamw" and seed else {}
        write_run(
            root / f"{name}-lr{lr}-decay{decay}-steps{steps}-seed{seed}",
            name,
            lr=lr,
            seed=seed,
            steps=steps,
            options={"weight_decay": decay},
            seconds_per_step=0.1 + 0.003 * len(name) + 0.001 * seed,
            **divergence,
        )


def _build_loss_curve(optimizer, options, seed, steps, schedule):
    generator = random.Random(optimizer)
    floor = 1.6 + 0.2 * generator.random() + 0.08 * (math.log10(options["lr"]) + 2.3 - generator.random()) ** 2
    floor += 0.3 * abs(options.get("weight_decay", 0.1) - 0.1) + random.Random(f"{optimizer}{seed}").gauss(0, 0.006)
    noise = 0.0 if schedule == "constant" else 0.12
    return lambda step: floor + 12 / (step + 5) ** 0.6 + noise * math.cos(math.pi * step / steps)


def _build_factor_records(stop, refresh_probability):
    generator = random.Random(0)
    rows = []
    for layer, part, side in itertools.product(range(2), ["attention.query", "mlp.up", "mlp.down"], ["left", "right"]):
        refreshes = 0
        for checks, step in enumerate(range(10, stop + 1, 10), 1):
            refreshes += checks == 1 or generator.random() < refresh_probability
            factor = {"name": f"blocks.{layer}.{part}.weight", "block": 0, "side": side}
            rows.append({"step": step, **factor, "damping": 1e-9, "proxy": None, "checks": checks})
            rows[-1]["refreshes"] = refreshes
    return sorted(rows, key=lambda row: row["step"])


if __name__ == "__main__":
    names = ["sf_normuon", "sf_adamw", "normuon", "muon", "adamw", "sgd", "foam", "shampoo", "shampoo_residual", "soap"]
    write_grid(Path(sys.argv[1]), names[:5], [1e-3, 3e-3, 1e-2, 3e-2, 0.1], horizons=(200, 400))
    write_grid(Path(sys.argv[1]), names, [1e-3, 3e-3, 1e-2, 3e-2, 0.1], (0.0, 0.01, 0.1, 0.3), horizons=(800,))
