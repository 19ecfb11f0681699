"""Shampoo: FOAM's step with fixed damping, and another rule for when to refresh."""

from typing import Unpack

import torch
from torch import Tensor

from optimizers.engine.factors import Factors
from optimizers.engine.hyperparameters import NonNegativeFloat
from optimizers.engine.iterates import Descent
from optimizers.engine.optimizer import Options, Params
from optimizers.engine.rule import UpdateRule
from optimizers.foam import InverseRootDirection, InverseRootHyperparameters, KroneckerOptimizer
from optimizers.numerics.linalg import compute_frobenius_norm, get_diagonal, rotate_to_basis


class ShampooHyperparameters(InverseRootHyperparameters):
    tolerance: NonNegativeFloat | None = None


class FixedDamping(InverseRootDirection):
    """Refreshes at every check, or with a `tolerance`, once the basis no longer diagonalizes the statistic."""

    name = "Shampoo"
    width_exponent = 1.0
    hyperparameter_class = ShampooHyperparameters

    def find_stale_factors(
        self, factors: Factors, statistic: Tensor, hyperparameters: ShampooHyperparameters
    ) -> list[bool]:
        if hyperparameters.tolerance is None:
            return [True] * len(statistic)
        rotated = rotate_to_basis(statistic, factors.basis)
        factors.eigenvalues.copy_(get_diagonal(rotated).clamp_min(0))
        residuals = compute_off_diagonal_fraction(rotated).tolist()
        for host_state, residual in zip(factors.host_states, residuals, strict=True):
            host_state["proxy"] = residual
        return [not residual <= hyperparameters.tolerance for residual in residuals]  # also if it is NaN


def compute_off_diagonal_fraction(rotated: Tensor) -> Tensor:
    """‖B − diag B‖_F / ‖B‖_F, and 0 where B is 0, of shape (count,)."""
    norm = compute_frobenius_norm(rotated)
    off_diagonal_norm = compute_frobenius_norm(rotated - get_diagonal(rotated).diag_embed())
    return torch.where(norm == 0, 0, off_diagonal_norm / norm).flatten()


class Shampoo(KroneckerOptimizer):
    """`FOAM`'s step with the damping fixed at `eps`, and a refresh at every check.

    With a `tolerance`, a check forms B = QᵀAQ and refreshes only if ‖B − diag B‖_F / ‖B‖_F exceeds it.
    Otherwise it sets d = max(diag B, 0) and rebuilds the root.
    """

    matrix_rule = UpdateRule(FixedDamping(), Descent())

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.95, 0.995),
        weight_decay: float = 4.2e-4,
        eps: float = 1e-9,
        tolerance: float | None = None,
        check_every: int = 20,
        root: float = 2,
        block_size: int = 1024,
        grafting: bool = True,
        bias_correction: bool = True,
        routing: str = "hidden",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            eps=eps,
            tolerance=tolerance,
            check_every=check_every,
            root=root,
            block_size=block_size,
            grafting=grafting,
            bias_correction=bias_correction,
            routing=routing,
            **options,
        )
