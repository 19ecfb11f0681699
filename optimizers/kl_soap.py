"""KL-SOAP: SOAP whose two factors are each estimated from the gradient as the other whitens it.

For an m × n block, with bases Q, and running estimates d of the factors' eigenvalues:

    G' = Q_Lᵀ·G·Q_R
    W = (1 − lr·weight_decay)·(W − lr·Q_L·Adam(G')·Q_Rᵀ)       Adam without bias correction
    L = β2·L + (1 − β2)·G·Q_R·diag(1 / d_R)·Q_Rᵀ·Gᵀ / n        and R likewise
    d_L = β2·d_L + (1 − β2)·mean over columns of G'² / d_R     and d_R likewise, from the old d_L

The first gradient sets the factors and their bases, and moves no weight. Every `check_every` steps after it, each
basis takes one power step and a QR. The initial d and the lower bound on d are those of the authors' code.
"""

import math
from typing import Unpack

import torch
from torch import Tensor

from optimizers.adam import ADAMW_FALLBACK, AdamScalars, AdamUpdate
from optimizers.engine.factors import FactorHyperparameters, Factors, get_factors
from optimizers.engine.iterates import Descent, DescentScalars
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import IterateHyperparameters, ParamState, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.precision import choose_product_dtype
from optimizers.soap import RotatedAdam, SOAPInputs, SOAPScalars, from_eigenbasis, init_basis, update_bases

INITIAL_EIGENVALUE = 0.1


class KLSOAPHyperparameters(FactorHyperparameters, IterateHyperparameters):
    """The direction reads `lr` and `weight_decay`, because the update is decayed too."""


class WhitenedFactors(RotatedAdam):
    name = "KL-SOAP"
    width_exponent = 1.0
    hyperparameter_class = KLSOAPHyperparameters

    def compute_scalars(self, step: int, hyperparameters: FactorHyperparameters) -> SOAPScalars:
        adam = AdamScalars.from_step(math.inf, hyperparameters.momentum, hyperparameters.beta2, hyperparameters.eps)
        return SOAPScalars(adam, is_first_step=step == 1, updates_bases=(step - 1) % hyperparameters.check_every == 0)

    def compute_update(self, inputs: SOAPInputs, hyperparameters: KLSOAPHyperparameters) -> ScaledUpdate:  # type: ignore[override]
        gradient, sides = inputs.gradient, get_factors(inputs, hyperparameters)
        left, is_vector, (_, rows, columns) = sides[0], len(sides) == 1, gradient.shape
        if inputs.scalars.is_first_step:
            for factors, other_size in zip(sides, (columns, rows), strict=False):
                factors.accumulate_gradient(gradient / math.sqrt(other_size))
                init_basis(factors)
                factors.eigenvalues.fill_(INITIAL_EIGENVALUE)
            return ScaledUpdate(torch.zeros_like(gradient))

        left_rotated = left.basis.mT.bmm(gradient)  # Q_Lᵀ·G
        rotated = left_rotated if is_vector else left_rotated.bmm(sides[1].basis)
        rotated_update = AdamUpdate([rotated], inputs.state, inputs.scalars.adam).materialize()
        update = from_eigenbasis(rotated_update, sides, choose_product_dtype(gradient, hyperparameters.matmul_dtype))

        # For each side: the gradient in the other side's basis, and the other side's whitening, 1 / √(d·size).
        operands: list[tuple[Tensor, Tensor | float]] = [(gradient, 1.0)]
        if not is_vector:
            operands = [
                (gradient.bmm(sides[1].basis), (columns * sides[1].eigenvalues).rsqrt().unsqueeze(1)),
                (left_rotated, (rows * left.eigenvalues).rsqrt().unsqueeze(2)),
            ]
        for factors, (half_rotated, whitening), other_dim in zip(sides, operands, (2, 1), strict=False):
            factors.accumulate_gradient(half_rotated * whitening)
            estimate = (rotated * whitening).square_().sum(dim=other_dim)
            min_eigenvalue = max(10, min(estimate.shape[1], 4000)) ** -2
            factors.eigenvalues.lerp_(estimate, 1 - hyperparameters.beta2).clamp_min_(min_eigenvalue)

        if inputs.scalars.updates_bases:
            update_bases(sides, inputs.state["momentum"], _run_power_step)
        return ScaledUpdate(update.mul_(1 - hyperparameters.lr * hyperparameters.weight_decay))  # decay is applied last


def _run_power_step(factors: Factors) -> None:
    factors.basis.copy_(torch.linalg.qr(factors.statistic.bmm(factors.basis)).Q)


class DescentFromSecondStep(Descent):
    name = Descent.name  # as in released states

    def compute_scalars(
        self, weights: Tensor, state: ParamState, hyperparameters: IterateHyperparameters
    ) -> DescentScalars:
        if state["step"] == 1:
            return DescentScalars(lr=0.0, weight_decay=0.0)
        return super().compute_scalars(weights, state, hyperparameters)


class KLSOAP(MatrixOptimizer):
    """With SOAP's `lr`, and otherwise its authors' defaults (arXiv 2509.03378). Other tensors get AdamW."""

    matrix_rule = UpdateRule(WhitenedFactors(), DescentFromSecondStep())
    fallback_rule = ADAMW_FALLBACK

    def __init__(
        self,
        params: Params,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.98),
        weight_decay: float = 0.01,
        eps: float = 1e-8,
        check_every: int = 10,
        block_size: int = 1024,
        routing: str = "hidden",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            eps=eps,
            check_every=check_every,
            block_size=block_size,
            routing=routing,
            **options,
        )
