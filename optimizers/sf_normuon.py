"""SF-NorMuon: NorMuon's direction under the schedule-free iterate.

z takes the steps, x is their weighted mean and the model to evaluate, and the parameters hold y, where gradients
are taken. For an m × n matrix with gradient G, at step t:

    M = momentum·M + (1 − momentum)·G
    P = polar(M)
    v = β2·v + (1 − β2)·mean over columns of P²
    U = P / (√v + eps)
    r = lr·min(1, t / warmup_steps)
    z = z − lr·weight_decay·z − 0.2·r·√(mn)·U / ‖U‖_F
    s = s + r²,  c = r² / s
    x = (1 − c)·x + c·z
    y = (1 − β1)·z + β1·x

The first four lines are below, and the rest are `engine.iterates.ScheduleFree`. tests/reference.py has a plain version.
"""

import math
from typing import TypedDict, Unpack

from torch import Tensor

from optimizers.adam import SF_ADAMW_FALLBACK
from optimizers.engine.hyperparameters import Beta, PositiveFloat
from optimizers.engine.iterates import ScheduleFree
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import BlockSpec, DirectionInputs, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.muon import PolarDirection, PolarHyperparameters
from optimizers.numerics.fast_polar import PolarCheck
from optimizers.numerics.linalg import compute_frobenius_norm, compute_norms


class NorMuonHyperparameters(PolarHyperparameters):
    beta2: Beta = 0.95
    eps: PositiveFloat = 1e-8
    row_norm: bool = True


class NorMuonState(TypedDict):
    momentum: Tensor  # M: (rows, columns)
    row_moment: Tensor  # v: (rows, 1)


class RowNormalizedPolar(PolarDirection):
    name = "NorMuon"
    width_exponent = 0.75
    hyperparameter_class = NorMuonHyperparameters

    def init_state(self, block: BlockSpec, hyperparameters: NorMuonHyperparameters) -> NorMuonState:
        return NorMuonState(momentum=block.new_zeros(), row_moment=block.new_zeros(block.rows, 1))

    def compute_update(
        self, inputs: DirectionInputs[NorMuonState, PolarCheck], hyperparameters: NorMuonHyperparameters
    ) -> ScaledUpdate:
        # M = momentum·M + (1 − momentum)·G;  P = polar(M)
        factor, row_moment = self.compute_polar_factor(inputs, hyperparameters), inputs.state["row_moment"]
        # 0.2·√(mn)·U / ‖U‖_F is P times one scale for each row, so U is never materialized.
        _, rows, columns = factor.shape
        row_norms = compute_norms(factor, (2,), row_moment.dtype)  # (count, rows, 1)
        if hyperparameters.row_norm:
            # v = β2·v + (1 − β2)·mean over columns of P²;  U = P / (√v + eps)
            row_moment.lerp_(row_norms.square() / columns, 1 - hyperparameters.beta2)
            divisor = row_moment.sqrt() + hyperparameters.eps
        else:
            divisor = row_norms.new_ones(())
        norm = compute_frobenius_norm(row_norms / divisor).clamp_min(1e-12)  # ‖U‖_F
        return ScaledUpdate(factor, 0.2 * math.sqrt(rows * columns) / (norm * divisor))


class SFNorMuon(MatrixOptimizer):
    """Schedule-free NorMuon: a good model at every step, without fixing the number of steps in advance.

    The equations are at the top of this file. Other tensors get SF-AdamW, with betas (0.95, 0.99), eps 1e-8 and
    decay by r at y.

    Args:
        params: a module, whose tensors are routed by role, or parameters or groups, which are routed by shape
            unless a group sets "matrix".
        warmup_steps: in steps, so that a run does not depend on its length.
        warmup_decay: decay by r instead of lr, as the authors' code does.
        decay_at: "y" subtracts that multiple of y from z, instead of that multiple of z.
        row_norm: False sets U = P.
        polar: "fast", "paper" or "svd"; see `numerics.fast_polar` and `numerics.polar`.
        options: see `MatrixOptimizer`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> optimizer = SFNorMuon(model, lr=0.01, warmup_steps=200)
        >>> model(torch.randn(16, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> with optimizer.averaged():
        ...     prediction = model(torch.randn(16, 4))

    Reference:
        Apte, Deshpande, Kumar, Chakrabarti and Kim, arXiv 2605.23061.
    """

    matrix_rule = UpdateRule(RowNormalizedPolar(), ScheduleFree(), fixed={"nesterov": False})
    fallback_rule = SF_ADAMW_FALLBACK

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.8,
        weight_decay: float = 0.05,
        eps: float = 1e-8,
        warmup_steps: int = 0,
        warmup_decay: bool = False,
        decay_at: str = "z",
        row_norm: bool = True,
        polar: str = "fast",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            momentum=momentum,
            weight_decay=weight_decay,
            eps=eps,
            warmup_steps=warmup_steps,
            warmup_decay=warmup_decay,
            decay_at=decay_at,
            row_norm=row_norm,
            polar=polar,
            **options,
        )
