"""FOAM's error proxy against the true error of a stale root, on synthetic matrices in float64."""

import inspect
import json
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from optimizers.foam import compute_drift, compute_error_proxy
from optimizers.numerics.linalg import rotate_to_basis
from optimizers.shampoo import compute_off_diagonal_fraction
from runner.reproduce.study import ProxyGrid
from runner.runs.source_code import PROJECT_CODE_DIGEST
from runner.system.files import compute_digest, write_text

LARGE_ERROR_FRACTION = 0.2  # of a configuration's true errors, which a score should find


def measure_proxy(grid: ProxyGrid, cache: Path) -> dict[str, Any]:
    """The data behind the study's figures. Each finished configuration is kept in `cache`, for an interrupted study."""
    cache.mkdir(parents=True, exist_ok=True)
    dampings = np.geomspace(*grid.dampings).tolist()
    code = [PROJECT_CODE_DIGEST, inspect.getsource(sample_matrices), inspect.getsource(compute_scores)]
    configurations, ratios = [], []
    for size, decay, drift_fraction in product(grid.sizes, grid.decays, grid.drifts):
        path = cache / f"{compute_digest([size, decay, drift_fraction, grid.roots, dampings, grid.trials, code])}.json"
        if not path.exists():
            draws = (sample_matrices(size, decay, drift_fraction, trial) for trial in range(grid.trials))
            write_text(path, json.dumps([compute_scores(*draw, grid.roots, dampings).tolist() for draw in draws]))
        by_root = np.array(json.loads(path.read_text())).transpose(1, 3, 0, 2)  # (root, score, trial, damping)
        for root, (error, proxy, residual) in zip(grid.roots, by_root, strict=True):
            configuration = {"size": size, "root": root, "decay": decay, "drift": drift_fraction}
            first = [[float(f"{value:.4g}") for value in values[0]] for values in (error, proxy, residual)]
            configurations.append(
                configuration | measure_agreement(error.ravel(), proxy.ravel(), residual.ravel()) | {"first": first}
            )
            ratios.append(error / proxy)
        print(f"n={size}, r={decay}, s={drift_fraction}", flush=True)
    pooled = {"samples": np.size(ratios), "median ratio": float(np.median(ratios))}
    return pooled | {"configurations": configurations}


def sample_matrices(size: int, decay: float, drift_fraction: float, trial: int) -> tuple[Tensor, Tensor, Tensor]:
    """A's eigenvalues i^(−decay) and its random basis, and A + BBᵀ with ‖BBᵀ‖_F = drift_fraction·‖A‖_F. B is square."""
    generator = torch.Generator().manual_seed(int(compute_digest([size, decay, drift_fraction, trial])[:8], 16))
    gaussian, b = torch.randn(2, size, size, dtype=torch.float64, generator=generator)
    basis = torch.linalg.qr(gaussian).Q
    eigenvalues = torch.arange(1, size + 1, dtype=torch.float64) ** -decay
    change = b @ b.T
    return (
        eigenvalues,
        basis,
        (basis * eigenvalues) @ basis.T + change * (drift_fraction * eigenvalues.norm() / change.norm()),
    )


def compute_scores(
    eigenvalues: Tensor, basis: Tensor, new: Tensor, roots: list[float], dampings: list[float]
) -> Tensor:
    """(roots, dampings, 3): the true error, the optimizer's own proxy h, and the residual rule's score."""
    new_eigenvalues, new_basis = torch.linalg.eigh(new)
    # ‖V·f·Vᵀ − Q·g·Qᵀ‖_F² = Σᵢⱼ (VᵀQ)ᵢⱼ²·(fᵢ − gⱼ)², so no root is formed, and nothing cancels.
    overlap = new_basis.T @ basis
    rotated, drifted = rotate_to_basis(new[None], basis[None]), compute_drift(new[None], basis[None], eigenvalues[None])
    scores = torch.empty(len(roots), len(dampings), 3, dtype=torch.float64)
    for column, damping in enumerate(dampings):
        scores[:, column, 2] = compute_off_diagonal_fraction(rotated + damping * torch.eye(len(new), dtype=new.dtype))
        for row, root in enumerate(roots):
            fresh, stale = ((values + damping) ** (-1 / root) for values in (new_eigenvalues, eigenvalues))
            scores[row, column, 0] = (fresh[:, None] - stale).mul_(overlap).norm() / stale.norm()
            scores[row, column, 1] = compute_error_proxy(drifted, eigenvalues[None] + damping, root)
    return scores


def measure_agreement(error: np.ndarray, proxy: np.ndarray, residual: np.ndarray) -> dict[str, Any]:
    large = error > np.quantile(error, 1 - LARGE_ERROR_FRACTION)
    return {
        "auc": compute_auc(proxy, large),
        "rival auc": compute_auc(residual, large),
        "pearson": float(np.corrcoef(np.log(error), np.log(proxy))[0, 1]),
        "spearman": float(spearmanr(error, proxy).statistic),
        "median ratio": float(np.median(error / proxy)),
        "largest ratio": float((error / proxy).max()),
    }


def compute_auc(score: np.ndarray, positive: np.ndarray) -> float:
    """The area under the ROC curve: the chance that a positive outscores a negative, with a tie as half."""
    return float((np.sign(score[positive, None] - score[~positive]).mean() + 1) / 2)
