"""Muon: the polar factor of the momentum."""

import math
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from optimizers.adam import ADAMW_FALLBACK
from optimizers.engine.hyperparameters import Beta, Hyperparameters
from optimizers.engine.iterates import Descent
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import BlockSpec, Direction, DirectionInputs, HostState, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.elementwise import lerp_stack_
from optimizers.numerics.fast_polar import INITIAL_HOST_STATE, PolarCheck, compute_fast_polar, is_polar_check
from optimizers.numerics.polar import compute_exact_polar, compute_paper_polar
from optimizers.numerics.precision import choose_product_dtype


class PolarHyperparameters(Hyperparameters):
    momentum: Beta = 0.95
    nesterov: bool = False
    polar: Literal["fast", "paper", "svd"] = "fast"
    matmul_dtype: torch.dtype | None = None


class PolarState(TypedDict):
    momentum: Tensor


class PolarDirection(Direction):
    """A direction that starts from the polar factor of the momentum."""

    accepts_strided_state = True

    def init_host_state(self, block: BlockSpec, hyperparameters: PolarHyperparameters) -> HostState:
        return dict(INITIAL_HOST_STATE)

    def estimate_cost(self, rows: int, columns: int) -> int:
        return rows * columns * min(rows, columns)

    def compute_scalars(self, step: int, hyperparameters: PolarHyperparameters) -> PolarCheck:
        return PolarCheck.from_step(step)

    def is_check_step(self, block: BlockSpec, scalars: PolarCheck, hyperparameters: PolarHyperparameters) -> bool:
        if hyperparameters.polar == "fast":
            return is_polar_check(block.rows, block.columns, scalars)
        return hyperparameters.polar == "svd"  # its solver reads from the device

    def get_variant(self, host_state: HostState) -> bool:
        return host_state["shrinks"]

    def compute_polar_factor(
        self, inputs: DirectionInputs[Any, PolarCheck], hyperparameters: PolarHyperparameters
    ) -> Tensor:
        """With β = `momentum`, set M = β·M + (1 − β)·G. Return polar(M), or with `nesterov` polar(β·M + (1 − β)·G)."""
        momentum = inputs.state["momentum"]
        lerp_stack_(momentum, inputs.gradient_blocks, 1 - hyperparameters.momentum)
        if hyperparameters.nesterov:
            momentum = momentum.clone()
            lerp_stack_(momentum, inputs.gradient_blocks, 1 - hyperparameters.momentum)
        if hyperparameters.polar == "svd":
            return compute_exact_polar(momentum)
        dtype = choose_product_dtype(momentum, hyperparameters.matmul_dtype)
        if hyperparameters.polar == "paper":
            return compute_paper_polar(momentum, dtype)
        return compute_fast_polar(momentum, dtype, inputs.host_states, inputs.variants, inputs.scalars)


class Polar(PolarDirection):
    """update = 0.2·√max(m, n)·P, for an m × n matrix whose momentum has the polar factor P."""

    name = "Muon"
    width_exponent = 0.5
    hyperparameter_class = PolarHyperparameters

    def init_state(self, block: BlockSpec, hyperparameters: PolarHyperparameters) -> PolarState:
        return PolarState(momentum=block.new_zeros())

    def compute_update(
        self, inputs: DirectionInputs[PolarState, PolarCheck], hyperparameters: PolarHyperparameters
    ) -> ScaledUpdate:
        factor = self.compute_polar_factor(inputs, hyperparameters)
        return ScaledUpdate(
            factor, inputs.state["momentum"].new_full((1, 1, 1), 0.2 * math.sqrt(max(factor.shape[1:])))
        )


class Muon(MatrixOptimizer):
    """`torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, and AdamW for the other tensors."""

    matrix_rule = UpdateRule(Polar(), Descent())
    fallback_rule = ADAMW_FALLBACK

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        polar: str = "paper",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, polar=polar, **options
        )
