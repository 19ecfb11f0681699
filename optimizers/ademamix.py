"""AdEMAMix: Adam with a second, slow momentum. At step t:

    M = β1·M + (1 − β1)·G      N = β3·N + (1 − β3)·G      V = β2·V + (1 − β2)·G²
    W = W − lr·((M / (1 − β1ᵗ) + α·N) / (√(V / (1 − β2ᵗ)) + eps) + weight_decay·W)

Over `alpha_warmup` steps α rises linearly from 0, and over `beta3_warmup` the half-life of β3 rises linearly from β1's.
"""

import math
from typing import NamedTuple, TypedDict, Unpack

from torch import Tensor

from optimizers.adam import AdamHyperparameters, AdamScalars, ElementwiseDirection, advance_moments
from optimizers.engine.hyperparameters import Beta, NonNegativeFloat
from optimizers.engine.iterates import Descent
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import BlockSpec, DirectionInputs, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.elementwise import add_scaled_


class AdEMAMixHyperparameters(AdamHyperparameters):
    beta3: Beta = 0.9999
    alpha: NonNegativeFloat = 2.0
    beta3_warmup: NonNegativeFloat = 0
    alpha_warmup: NonNegativeFloat = 0


class AdEMAMixState(TypedDict):
    second_moment: Tensor  # V
    momentum: Tensor  # M
    slow_momentum: Tensor  # N


class AdEMAMixScalars(NamedTuple):
    adam: AdamScalars
    alpha: float
    beta3: float


class MixedMomentum(ElementwiseDirection):
    name = "AdEMAMix"
    width_exponent = 1.0
    hyperparameter_class = AdEMAMixHyperparameters

    def init_state(self, block: BlockSpec, hyperparameters: AdEMAMixHyperparameters) -> AdEMAMixState:
        return AdEMAMixState(
            second_moment=block.new_zeros(), momentum=block.new_zeros(), slow_momentum=block.new_zeros()
        )

    def compute_scalars(self, step: int, hyperparameters: AdEMAMixHyperparameters) -> AdEMAMixScalars:
        beta1, beta3 = hyperparameters.momentum, hyperparameters.beta3
        alpha = hyperparameters.alpha * step / max(step, hyperparameters.alpha_warmup)
        if step < hyperparameters.beta3_warmup:
            fraction = step / hyperparameters.beta3_warmup
            beta3 = 0.5 ** (1 / ((1 - fraction) * _compute_half_life(beta1) + fraction * _compute_half_life(beta3)))
        return AdEMAMixScalars(
            AdamScalars.from_step(step, beta1, hyperparameters.beta2, hyperparameters.eps), alpha, beta3
        )

    def compute_update(
        self, inputs: DirectionInputs[AdEMAMixState, AdEMAMixScalars], hyperparameters: AdEMAMixHyperparameters
    ) -> ScaledUpdate:
        gradient, state, (adam, alpha, beta3) = inputs.gradient, inputs.state, inputs.scalars
        momentum, denominator = advance_moments(gradient, state, adam)
        slow_momentum, update = state["slow_momentum"].lerp_(gradient, 1 - beta3), momentum.clone()
        add_scaled_([update], [slow_momentum], alpha * adam.correction1)
        return ScaledUpdate(update.div_(denominator).mul_(adam.sqrt_correction2 / adam.correction1))


def _compute_half_life(beta: float) -> float:
    return math.log(0.5) / math.log(beta + 1e-8)  # the authors' offset, which allows beta = 0


class AdEMAMix(MatrixOptimizer):
    """For every tensor, with the defaults of the authors' code (arXiv 2409.03137). Their third beta is `beta3` here."""

    matrix_rule = fallback_rule = UpdateRule(MixedMomentum(), Descent())

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float = 0.9999,
        alpha: float = 2.0,
        beta3_warmup: int = 0,
        alpha_warmup: int = 0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            beta3=beta3,
            alpha=alpha,
            beta3_warmup=beta3_warmup,
            alpha_warmup=alpha_warmup,
            eps=eps,
            weight_decay=weight_decay,
            **options,
        )
