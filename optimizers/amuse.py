"""AMUSE: schedule-free Muon, whose interpolation β rises during training, which moves y towards x.

With r, s and c as in SF-NorMuon, and c₀ the last c of the warm-up:

    β = betas[0] during the warm-up, and then 1 − (1 − betas[0])·(c·(1 − c₀) / (c₀·(1 − c)))^rho
    x = y + (1 − 1/β)·(z − y)
    z = (1 − r·weight_decay)·z − r·(Muon's update)
    x = (1 − c)·x + c·z,  y = (1 − β)·z + β·x

As in the authors' code, the second line uses the new β, although y was computed with the previous one.
"""

from typing import Unpack

from torch import Tensor

from optimizers.adam import AdamWithoutMomentum
from optimizers.engine.hyperparameters import NonNegativeFloat
from optimizers.engine.iterates import (
    MIN_INTERPOLATION_TO_DERIVE_X,
    ScheduleFree,
    ScheduleFreeHyperparameters,
    ScheduleFreeScalars,
    ScheduleFreeState,
)
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import UpdateRule
from optimizers.muon import Polar

FIXED_DECAY = {"warmup_decay": True, "decay_at": "z"}


class AMUSEHyperparameters(ScheduleFreeHyperparameters):
    warmup_steps: NonNegativeFloat = 100
    rho: NonNegativeFloat = 0.8

    def validate(self) -> None:
        super().validate()
        if self.warmup_steps < 1:
            raise ValueError(f"warmup_steps must be at least 1 for AMUSE, not {self.warmup_steps!r}")
        if self.interpolation < MIN_INTERPOLATION_TO_DERIVE_X:
            raise ValueError(
                f"betas[0] must be at least {MIN_INTERPOLATION_TO_DERIVE_X} for AMUSE, which divides by it"
            )


class AMUSEState(ScheduleFreeState):
    warm_c: float  # c₀


class RisingInterpolation(ScheduleFree):
    name = ScheduleFree.name  # as in released states
    hyperparameter_class = AMUSEHyperparameters

    def init_state(self, weights: Tensor, hyperparameters: ScheduleFreeHyperparameters) -> AMUSEState:
        return {**super().init_state(weights, hyperparameters), "warm_c": 0.0}

    def compute_scalars(
        self,
        weights: Tensor,
        state: AMUSEState,  # type: ignore[override]
        hyperparameters: AMUSEHyperparameters,  # type: ignore[override]
    ) -> ScheduleFreeScalars:
        scalars = super().compute_scalars(weights, state, hyperparameters)
        c, beta = scalars.average_weight, scalars.interpolation
        if state["step"] <= hyperparameters.warmup_steps:
            state["warm_c"] = c
        elif c < state["warm_c"]:  # always, unless a scheduler has raised lr
            odds_ratio = c * (1 - state["warm_c"]) / (state["warm_c"] * (1 - c))
            beta = state["interpolation"] = 1 - (1 - beta) * odds_ratio**hyperparameters.rho
        return scalars._replace(previous_interpolation=beta, interpolation=beta)


class AMUSE(MatrixOptimizer):
    """The equations are at the top of this file. Other tensors get Adam's update with no momentum, under `betas[1]`.

    Args:
        rho: how fast β rises; 0 keeps it at `betas[0]`.
        warmup_steps: at least 1, since β's rise is measured from the end of the warm-up.
    """

    matrix_rule = UpdateRule(Polar(), RisingInterpolation(), fixed=FIXED_DECAY | {"nesterov": True})
    fallback_rule = UpdateRule(AdamWithoutMomentum(), RisingInterpolation(), fixed=FIXED_DECAY | {"eps": 1e-10})

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        betas: tuple[float, float] = (0.6, 0.999),
        rho: float = 0.8,
        momentum: float = 0.95,
        weight_decay: float = 0.05,
        warmup_steps: int = 100,
        polar: str = "paper",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            rho=rho,
            momentum=momentum,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            polar=polar,
            **options,
        )
