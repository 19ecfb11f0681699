"""Adam's direction, the two fallback rules that use it, and schedule-free AdamW."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple, NotRequired, Self, TypedDict, Unpack

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optimizers.engine.hyperparameters import Beta, Hyperparameters, PositiveFloat
from optimizers.engine.iterates import Descent, ScheduleFree
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import BlockSpec, Direction, DirectionInputs, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.elementwise import add_product_
from optimizers.numerics.linalg import stack_blocks
from optimizers.numerics.torch_private import fused_adamw_

MAX_STRIP_ELEMENTS = 2**19  # an embedding is updated in strips of rows that fit in the cache


class AdamScalars(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    correction1: float  # 1 − β1ᵗ
    correction2: float  # 1 − β2ᵗ
    sqrt_correction2: float

    @classmethod
    def from_step(cls, step: float, beta1: float, beta2: float, eps: float) -> Self:
        """An infinite `step` disables the bias correction."""
        return cls(beta1, beta2, eps, 1 - beta1**step, 1 - beta2**step, math.sqrt(1 - beta2**step))


def advance_moments(gradient: Tensor, state: Mapping[str, Any], scalars: AdamScalars) -> tuple[Tensor, Tensor]:
    """Return M, or G if `state` has no momentum, and √V + eps·√(1 − β2ᵗ)."""
    momentum = state["momentum"].lerp_(gradient, 1 - scalars.beta1) if "momentum" in state else gradient
    second_moment = add_product_(state["second_moment"].mul_(scalars.beta2), gradient, gradient, 1 - scalars.beta2)
    return momentum, second_moment.sqrt().add_(scalars.eps * scalars.sqrt_correction2)


class AdamUpdate(NamedTuple):
    """A lazy update: torch's fused AdamW advances the moments and the weights in one pass.

    That kernel takes only Python floats, so a traced step uses plain operations, which the compiler fuses.
    """

    gradient_blocks: list[Tensor]
    state: Mapping[str, Any]  # has "second_moment", and "momentum" unless β1 is always 0
    scalars: AdamScalars

    @property
    def is_traced(self) -> bool:
        return any(isinstance(scalar, Tensor) for scalar in self.scalars)

    def materialize(self) -> Tensor:
        if self.is_traced:
            gradient = stack_blocks(self.gradient_blocks).view_as(self.state["second_moment"])
            momentum, denominator = advance_moments(gradient, self.state, self.scalars)
            return momentum / denominator * (self.scalars.sqrt_correction2 / self.scalars.correction1)
        update = torch.zeros_like(self.state["second_moment"])
        self.apply_to(self._split_like_gradients(update), lr=-1.0, weight_decay=0.0)
        return update

    def apply_to(self, blocks: list[Tensor], lr: Any, weight_decay: Any) -> None:
        if self.is_traced:
            return ScaledUpdate(self.materialize()).apply_to(blocks, lr, weight_decay)
        beta1, beta2, eps, correction1, _, sqrt_correction2 = self.scalars
        # The kernel ignores strides.
        weights, gradients = ([block.contiguous() for block in side] for side in (blocks, self.gradient_blocks))
        fused_adamw_(
            weights,
            gradients,
            self._split_like_gradients(self.state["momentum"]) if "momentum" in self.state else gradients,  # M = G
            self._split_like_gradients(self.state["second_moment"]),
            [],
            [_get_infinite_step_tensor(blocks[0].device)] * len(blocks),
            lr=lr * sqrt_correction2 / correction1,
            beta1=beta1,
            beta2=beta2,
            eps=eps * sqrt_correction2,
            weight_decay=weight_decay * correction1 / sqrt_correction2,
            amsgrad=False,
            maximize=False,
        )
        for block, updated in zip(blocks, weights, strict=True):
            if updated is not block:
                block.copy_(updated)
        increment_version(blocks)  # the kernel does not, and autograd and weight caches rely on the version counter

    def _split_like_gradients(self, stack: Tensor) -> list[Tensor]:
        return list(stack.view(len(self.gradient_blocks), *self.gradient_blocks[0].shape).unbind())


@cache
def _get_infinite_step_tensor(device: torch.device) -> Tensor:
    """An infinite step disables the kernel's bias correction, which a GPU computes in float32."""
    return torch.full((), math.inf, dtype=torch.float32, device=device)


class ElementwiseDirection(Direction):
    elementwise = True

    def get_max_block_shape(self, rows: int, columns: int, hyperparameters: Any) -> tuple[int, int]:
        return max(1, MAX_STRIP_ELEMENTS // columns), columns


class SecondMomentHyperparameters(Hyperparameters):
    beta2: Beta = 0.999
    eps: PositiveFloat = 1e-8


class AdamHyperparameters(SecondMomentHyperparameters):
    momentum: Beta = 0.9


class AdamState(TypedDict):
    second_moment: Tensor
    momentum: NotRequired[Tensor]


class Adam(ElementwiseDirection):
    """M = momentum·M + (1 − momentum)·G
    V = β2·V + (1 − β2)·G²
    update = (M / (1 − momentumᵗ)) / (√(V / (1 − β2ᵗ)) + eps)
    """

    name = "AdamW"
    width_exponent = 1.0
    hyperparameter_class: ClassVar[type[Hyperparameters]] = AdamHyperparameters

    def init_state(self, block: BlockSpec, hyperparameters: AdamHyperparameters) -> AdamState:
        return AdamState(second_moment=block.new_zeros(), momentum=block.new_zeros())

    def compute_scalars(self, step: int, hyperparameters: AdamHyperparameters) -> AdamScalars:
        return AdamScalars.from_step(step, hyperparameters.momentum, hyperparameters.beta2, hyperparameters.eps)

    def compute_update(self, inputs: DirectionInputs[AdamState, AdamScalars], hyperparameters: Any) -> AdamUpdate:
        return AdamUpdate(inputs.gradient_blocks, inputs.state, inputs.scalars)


class AdamWithoutMomentum(Adam):
    """`Adam` with G instead of M."""

    name = "SF-AdamW"
    hyperparameter_class = SecondMomentHyperparameters

    def init_state(self, block: BlockSpec, hyperparameters: SecondMomentHyperparameters) -> AdamState:
        return AdamState(second_moment=block.new_zeros())

    def compute_scalars(self, step: int, hyperparameters: SecondMomentHyperparameters) -> AdamScalars:
        return AdamScalars.from_step(step, 0.0, hyperparameters.beta2, hyperparameters.eps)


ADAMW_FALLBACK = UpdateRule(Adam(), Descent(), fixed={"momentum": 0.9, "beta2": 0.95, "eps": 1e-8})
SF_ADAMW_FALLBACK = UpdateRule(
    AdamWithoutMomentum(),
    ScheduleFree(),
    fixed={"interpolation": 0.95, "beta2": 0.99, "eps": 1e-8, "warmup_decay": True, "decay_at": "y"},
)


class SFAdamW(MatrixOptimizer):
    """Schedule-free AdamW for every tensor. It equals `schedulefree.AdamWScheduleFree`, and has its defaults.

        V = β2·V + (1 − β2)·G²
        z = z − r·(G / (√(V / (1 − β2ᵗ)) + eps) + weight_decay·y)

    r, x and y are as in `SFNorMuon`. `decay_at="z"` decays z instead of y.
    """

    matrix_rule = fallback_rule = UpdateRule(AdamWithoutMomentum(), ScheduleFree(), fixed={"warmup_decay": True})

    def __init__(
        self,
        params: Params,
        lr: float = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        decay_at: str = "y",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            decay_at=decay_at,
            **options,
        )
