"""The timings in `scripts.gpu_check` that need the runner. `small` selects a tiny workload for a CPU."""

import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.launch.overrides import quote_value
from runner.runs import records
from runner.system.process import count_available_cores
from scripts import profile_step
from scripts.benchmark_images import IMAGENET_AUGMENTATION, generate_jpeg

OPTIMIZER_OVERRIDES = {
    "SF-NorMuon": ["optimizer=sf_normuon"],
    "FOAM": ["optimizer=foam"],
    "torch.optim.Muon": ["optimizer=adamw", "optimizer._target_=scripts.torch_muon.TorchMuon"],
    "fused AdamW": ["optimizer=adamw"],
}


def time_training_steps(small: bool) -> list[dict[str, Any]]:
    workload = ["model.width=32", "dataset.context=16", "device=cpu"] if small else profile_step.GPT_125M
    rows = []
    for name, overrides in OPTIMIZER_OVERRIDES.items():
        metrics, _ = profile_step.profile_training_step([*workload, *overrides], window_count=1, max_operations=0)
        rows.append(metrics | {"optimizer": name})
    return rows


def measure_loader_fraction(small: bool) -> dict[str, Any]:
    """Train ViT-S/16 on synthetic JPEGs with ImageNet's size and augmentation, and return where the time went."""
    with tempfile.TemporaryDirectory() as directory:
        for index in range(24 if small else 320):
            path = Path(directory, "images", f"class{index % 2}", f"{index}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(generate_jpeg())
        subdirectories = {"dataset.path": "images", "dataset.cache": "cache", "output": "runs"}
        overrides = ["dataset=image_folder", "optimizer=foam", "wandb.mode=disabled", "curves=false"]
        overrides += [f"{key}={quote_value(str(Path(directory, name)))}" for key, name in subdirectories.items()]
        overrides += [f"dataset.{key}={value}" for key, value in asdict(IMAGENET_AUGMENTATION).items()]
        large = ["model=vit_s16", "dataset.image_size=224", "train.batch_size=256", "train.steps=100"]
        overrides += ["dataset.image_size=16", "train.steps=3", "device=cpu"] if small else large
        subprocess.run([sys.executable, "-m", "runner", *overrides], check=True, stdout=subprocess.DEVNULL)
        (run_directory,) = Path(directory, "runs").iterdir()
        summary = records.read_summary(run_directory)
    fractions = {
        f"in {part}": f"{summary[f'time/{part}'] / summary['time/train']:.0%}" for part in ("data", "optimizer")
    }
    return {
        "cores": count_available_cores(),
        "images per second": f"{summary['train/examples_per_second']:,.0f}",
        **fractions,
    }
