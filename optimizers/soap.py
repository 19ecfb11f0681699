"""SOAP: Adam in the eigenbases of the Kronecker factors.

    G' = Q_Lᵀ·G·Q_R
    W = W − lr·(Q_L·Adam(G')·Q_Rᵀ + weight_decay·W)

The first gradient sets the bases, by `eigh`, and gives no update.
Every `check_every` steps, each takes one power step and a QR.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from optimizers.adam import ADAMW_FALLBACK, AdamScalars, AdamUpdate
from optimizers.engine.factors import (
    FactorHyperparameters,
    Factors,
    KroneckerDirection,
    KroneckerState,
    apply_kronecker_factors,
    get_factors,
)
from optimizers.engine.iterates import Descent
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import BlockSpec, DirectionInputs, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.precision import choose_product_dtype


class SOAPScalars(NamedTuple):
    adam: AdamScalars
    is_first_step: bool
    updates_bases: bool


SOAPInputs = DirectionInputs[KroneckerState, SOAPScalars]


class RotatedAdam(KroneckerDirection):
    """Both moments are stored in the eigenbasis, which saves two products a step."""

    name = "SOAP"
    width_exponent = 1.0
    hyperparameter_class = FactorHyperparameters

    def compute_scalars(self, step: int, hyperparameters: FactorHyperparameters) -> SOAPScalars:
        adam = AdamScalars.from_step(step - 1, hyperparameters.momentum, hyperparameters.beta2, hyperparameters.eps)
        return SOAPScalars(adam, is_first_step=step == 1, updates_bases=step % hyperparameters.check_every == 0)

    def is_check_step(self, block: BlockSpec, scalars: SOAPScalars, hyperparameters: Any) -> bool:
        return scalars.is_first_step or scalars.updates_bases

    def compute_update(self, inputs: SOAPInputs, hyperparameters: FactorHyperparameters) -> ScaledUpdate:
        gradient, state, sides = inputs.gradient, inputs.state, get_factors(inputs, hyperparameters)
        for factors in sides:
            factors.accumulate_gradient(gradient)
        if inputs.scalars.is_first_step:
            # In its own eigenbasis a gradient is diagonal, and Adam would amplify the rounding errors off the diagonal.
            for factors in sides:
                init_basis(factors)
            return ScaledUpdate(torch.zeros_like(gradient))

        # Rounding the gradient would lose its small components. Adam's output has no such range, so it may be rounded.
        fast_dtype = choose_product_dtype(gradient, hyperparameters.matmul_dtype)
        rotated = to_eigenbasis(gradient, sides, fast_dtype if hyperparameters.matmul_dtype else gradient.dtype)
        update = from_eigenbasis(AdamUpdate([rotated], state, inputs.scalars.adam).materialize(), sides, fast_dtype)
        if inputs.scalars.updates_bases:
            update_bases(sides, state["momentum"], lambda factors: _run_power_step(factors, state["second_moment"]))
        return ScaledUpdate(update)


def init_basis(factors: Factors) -> None:
    factors.refresh_bases(range(len(factors.statistic)), factors.statistic)
    factors.basis.copy_(factors.basis.flip(2))  # descending eigenvalues, the order that QR preserves


def update_bases(sides: list[Factors], momentum: Tensor, update_basis: Callable[[Factors], None]) -> None:
    """Call `update_basis` on each side, and rotate `momentum` from the previous bases into the new ones."""
    unrotated = from_eigenbasis(momentum, sides, momentum.dtype)
    for factors in sides:
        update_basis(factors)
    momentum.copy_(to_eigenbasis(unrotated, sides, momentum.dtype))


def to_eigenbasis(stack: Tensor, sides: list[Factors], dtype: torch.dtype) -> Tensor:
    """Q_Lᵀ·X·Q_R, with the products in `dtype`."""
    bases = [factors.basis.mT if factors.side == "left" else factors.basis for factors in sides]
    return apply_kronecker_factors(stack, bases, dtype, dtype).to(stack)


def from_eigenbasis(stack: Tensor, sides: list[Factors], dtype: torch.dtype) -> Tensor:
    """Q_L·X·Q_Rᵀ, with the products in `dtype`."""
    bases = [factors.basis if factors.side == "left" else factors.basis.mT for factors in sides]
    return apply_kronecker_factors(stack, bases, dtype, dtype).to(stack)


def _run_power_step(factors: Factors, second_moment: Tensor) -> None:
    """Q = QR(AQ), with the columns sorted by their Rayleigh quotients. `second_moment` is permuted to match."""
    product = factors.statistic @ factors.basis
    order = (factors.basis * product).sum(dim=1).argsort(dim=1, descending=True, stable=True)  # (count, n)
    factors.basis.copy_(torch.linalg.qr(product.take_along_dim(order.unsqueeze(1), dim=2)).Q)
    dim = 1 if factors.side == "left" else 2
    second_moment.copy_(second_moment.take_along_dim(order.unsqueeze(3 - dim), dim=dim))


class SOAP(MatrixOptimizer):
    """Adam in the eigenbases of Shampoo's factors (arXiv 2409.11321), and AdamW for the other tensors."""

    matrix_rule = UpdateRule(RotatedAdam(), Descent())
    fallback_rule = ADAMW_FALLBACK

    def __init__(
        self,
        params: Params,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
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
