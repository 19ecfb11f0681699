"""The two built-in iterates. Any direction works with either."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, TypedDict, cast

import torch
from torch import Tensor

from optimizers.engine.hyperparameters import Beta, NonNegativeFloat
from optimizers.engine.rule import Iterate, IterateHyperparameters, ParamState
from optimizers.engine.updates import Update
from optimizers.numerics.elementwise import add_scaled_, lerp_
from optimizers.numerics.torch_private import foreach_copy_

# x = y + (1 − 1/β)·(z − y) amplifies rounding errors by 1/β, and is undefined at 0. Below this β, x is stored.
MIN_INTERPOLATION_TO_DERIVE_X = 0.1


class DescentScalars(NamedTuple):
    lr: float
    weight_decay: float


class Descent(Iterate):
    """W = W − lr·(update + weight_decay·W)"""

    name = "descent"

    def compute_scalars(
        self, weights: Tensor, state: ParamState, hyperparameters: IterateHyperparameters
    ) -> DescentScalars:
        return DescentScalars(hyperparameters.lr, hyperparameters.weight_decay)

    def apply_update(
        self,
        update: Update,
        blocks: dict[str, list[Tensor]],
        scalars: DescentScalars,
        hyperparameters: IterateHyperparameters,
    ) -> None:
        update.apply_to(blocks["weights"], scalars.lr, scalars.weight_decay)


class ScheduleFreeHyperparameters(IterateHyperparameters):
    interpolation: Beta = 0.9
    warmup_steps: NonNegativeFloat = 0
    warmup_decay: bool = False  # True decays by r instead of lr
    decay_at: Literal["z", "y"] = "z"


class ScheduleFreeState(TypedDict):
    step: NotRequired[int]  # added by the engine
    z: Tensor
    x: NotRequired[Tensor]  # only once β has been below MIN_INTERPOLATION_TO_DERIVE_X
    y: Tensor | None  # None in train mode, where the parameter holds y
    interpolation: float  # the β that y was computed with
    s: float  # the sum of the averaging weights
    c: float  # the last step's fraction of that sum
    largest_r: float


class ScheduleFreeScalars(NamedTuple):
    lr: float  # r
    weight_decay: float  # relative to r
    average_weight: float  # c
    previous_interpolation: float
    interpolation: float
    stores_x: bool


class ScheduleFree(Iterate):
    """z takes the steps, x is the weighted average of z, and the parameter holds y. With β = `interpolation`:

        r = lr·min(1, t / warmup_steps)
        z = z − lr·weight_decay·z − r·update
        s = s + r²,  c = r² / s
        x = (1 − c)·x + c·z
        y = (1 − β)·z + β·x

    The state holds the β of the last step, so x can be derived from y and z even if a scheduler changes β.
    """

    name = "schedule-free"
    hyperparameter_class = ScheduleFreeHyperparameters
    sequence_names: ClassVar[tuple[str, ...]] = ("z", "x")
    beta1_name = "interpolation"

    def init_state(self, weights: Tensor, hyperparameters: ScheduleFreeHyperparameters) -> ScheduleFreeState:
        stores_x = hyperparameters.interpolation < MIN_INTERPOLATION_TO_DERIVE_X
        names = [name for name in self.sequence_names if name != "x" or stores_x]
        sequences = {name: weights.clone(memory_format=torch.contiguous_format) for name in names}
        return cast(ScheduleFreeState, dict(sequences, y=None, interpolation=1.0, s=0.0, c=0.0, largest_r=0.0))

    def compute_scalars(
        self, weights: Tensor, state: ScheduleFreeState, hyperparameters: ScheduleFreeHyperparameters
    ) -> ScheduleFreeScalars:
        step, warmup_steps = state["step"], hyperparameters.warmup_steps
        if step > 1 and not state["s"]:  # lr has been 0 so far, as in the dummy step of torch.distributed.checkpoint
            state.update(self.init_state(weights, hyperparameters))
        if "x" not in state and hyperparameters.interpolation < MIN_INTERPOLATION_TO_DERIVE_X:
            state["x"] = compute_average(weights, state).contiguous()

        warmup_factor = min(1.0, step / warmup_steps) if warmup_steps else 1.0
        r = hyperparameters.lr * warmup_factor
        weight_decay = hyperparameters.weight_decay / (1.0 if hyperparameters.warmup_decay else warmup_factor)
        state["largest_r"] = max(state["largest_r"], r)  # a scheduler that lowers lr does not change the average
        state["s"] += state["largest_r"] ** 2
        state["c"] = state["largest_r"] ** 2 / state["s"] if state["s"] else 0.0
        previous_interpolation, state["interpolation"] = state["interpolation"], hyperparameters.interpolation
        return ScheduleFreeScalars(
            r, weight_decay, state["c"], previous_interpolation, state["interpolation"], "x" in state
        )

    def apply_update(
        self,
        update: Update,
        blocks: dict[str, list[Tensor]],
        scalars: ScheduleFreeScalars,
        hyperparameters: ScheduleFreeHyperparameters,
    ) -> None:
        y, z = blocks["weights"], blocks["z"]
        if scalars.stores_x:
            foreach_copy_(y, blocks["x"])
        else:
            lerp_(y, z, 1 - 1 / scalars.previous_interpolation)
        # The weights now hold the previous x.
        if hyperparameters.decay_at == "y":  # decay at the previous y is split into decay at x and decay at z
            decay_at_x = scalars.weight_decay * scalars.previous_interpolation
            update.apply_to(z, scalars.lr, scalars.weight_decay - decay_at_x)
            add_scaled_(z, y, -scalars.lr * decay_at_x)
        else:
            update.apply_to(z, scalars.lr, scalars.weight_decay)
        # One interpolation combines the updates of x and y.
        lerp_(y, z, 1 - scalars.interpolation * (1 - scalars.average_weight))
        if scalars.stores_x:
            lerp_(blocks["x"], z, scalars.average_weight)


def has_average(state: Mapping[str, Any]) -> bool:
    """Return True for the state of a `ScheduleFree` iterate. No other iterate may use the key "y"."""
    return "y" in state


def compute_average(y: Tensor, state: Mapping[str, Any]) -> Tensor:
    """Return the schedule-free x of one parameter."""
    if not state["s"]:
        return y.clone()
    return state["x"] if "x" in state else y.lerp(state["z"], 1 - 1 / state["interpolation"])
