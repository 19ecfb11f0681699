"""An update rule is a direction, which computes updates from gradients, and an iterate, which applies them.

Both have a host method, `compute_scalars`, which receives Python numbers and may branch on them, and a tensor method,
`compute_update` or `apply_update`. In the tensor method, each float in the scalars and the hyperparameters may arrive
as a 0-D tensor, so that one traced graph can serve every step. docs/new-optimizer.md is the guide.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from optimizers.engine.hyperparameters import Hyperparameters, NonNegativeFloat
from optimizers.engine.updates import Update
from optimizers.numerics.linalg import stack_blocks
from optimizers.numerics.variants import Variants

ParamGroup = dict[str, Any]
ParamState = dict[str, Any]  # `optimizer.state[param]`; state_dict.py lists its keys
HostState = dict[str, Any]  # one block's Python numbers, which are read without synchronizing with the device

RESERVED_STATE_KEYS = ("step", "tiles", "master", "weights", "y")


class BlockSpec(NamedTuple):
    """Describes a block: a matrix, or one rectangle of a matrix that exceeds `Direction.get_max_block_shape`."""

    rows: int
    columns: int
    is_vector: bool  # the parameter has at most one dimension above 1, and is viewed as a column
    dtype: torch.dtype  # of the state: float64 for float64 weights, and otherwise float32
    device: torch.device  # "meta" when only the shapes are needed

    def new_zeros(self, *shape: int) -> Tensor:
        """`shape` defaults to (rows, columns)."""
        return torch.zeros(shape or (self.rows, self.columns), dtype=self.dtype, device=self.device)


@dataclass
class DirectionInputs[State, Scalars]:
    """The arguments of `Direction.compute_update` for one stack: `count` blocks with the same shape and step."""

    gradient_blocks: list[Tensor]  # each (rows, columns), read-only; foreach kernels take them without a copy
    state: State  # the tensors of `init_state`, each with a leading dimension of `count`
    host_states: list[HostState]  # at a check, the result of `init_host_state` for each block; otherwise empty
    scalars: Scalars  # the result of `compute_scalars`
    variants: Variants = field(default_factory=dict)  # between checks, the blocks grouped by `get_variant`
    _gradient: Tensor | None = None

    @property
    def gradient(self) -> Tensor:
        """The gradients as one read-only tensor of shape (count, rows, columns)."""
        if self._gradient is None:  # the compiler cannot trace `cached_property`
            self._gradient = stack_blocks(self.gradient_blocks)
        return self._gradient


class Direction(ABC):
    """Computes updates from gradients. A subclass must implement `compute_update`; the other methods are optional.

    One instance serves every optimizer of a class, so it must keep no state in its attributes.

    Attributes:
        name: shown by `routing()` and stored in `state_dict()`. Defaults to the class name.
        hyperparameter_class: declares the fields of each method's `hyperparameters` argument.
        elementwise: True if each element's update depends on that element alone. Each rank then updates its local
            shard without communication. Every state tensor must have the block's shape, and there is no host state.
        accepts_strided_state: True lets the engine store a state tensor in the memory order of transposed weights.
        width_exponent: the e for which a hidden matrix's best learning rate is proportional to width^(−e). With None,
            `scale_to_width` raises ValueError. See docs/scaling.md.
    """

    name: ClassVar[str]
    hyperparameter_class: ClassVar[type[Hyperparameters]] = Hyperparameters
    elementwise: ClassVar[bool] = False
    accepts_strided_state: ClassVar[bool] = False
    width_exponent: ClassVar[float | None] = None

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def init_state(self, block: BlockSpec, hyperparameters: Any) -> Mapping[str, Any]:
        """Return the initial state tensors of one block, each with at least one dimension."""
        return {}

    def init_host_state(self, block: BlockSpec, hyperparameters: Any) -> HostState:
        """Return the initial Python numbers of one block. torch.distributed.checkpoint drops keys added later."""
        return {}

    def compute_scalars(self, step: int, hyperparameters: Any) -> Any:
        """Return the values that depend on `step`, such as bias corrections. `step` counts from 1 for each tensor."""
        return None

    @abstractmethod
    def compute_update(self, inputs: DirectionInputs[Any, Any], hyperparameters: Any) -> Tensor | Update:
        """Advance `inputs.state` in place, and return the update that the iterate scales by lr and subtracts.

        A returned tensor has the shape (count, rows, columns). It is not modified, so it may be a state tensor.
        Each block's update must be independent of the other blocks, because the stacks depend on the device and ranks.
        """

    def get_max_block_shape(self, rows: int, columns: int, hyperparameters: Any) -> tuple[int, int]:
        """A larger matrix is partitioned into blocks. Unless `elementwise`, saved states depend on this shape."""
        return rows, columns

    def estimate_cost(self, rows: int, columns: int) -> int:
        """Return the relative cost of one block's update, which is used to balance the ranks."""
        return rows * columns

    def is_check_step(self, block: BlockSpec, scalars: Any, hyperparameters: Any) -> bool:
        """Return True if this step reads from the device or uses `inputs.host_states`. Such a step is never traced."""
        return bool(self.init_host_state(block, hyperparameters))

    def get_variant(self, host_state: HostState) -> Hashable:
        """Return the part of one block's host state that the steps between checks depend on: one of a few values."""
        return None

    def compute_width_factors(self, group: ParamGroup, width_ratio: float) -> dict[str, float]:
        """Return the factor for each of the direction's own hyperparameters in `group` that depends on the width."""
        return {}


class IterateHyperparameters(Hyperparameters):
    lr: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0


class Iterate(ABC):
    """Applies updates to the weights, elementwise. A subclass must implement `compute_scalars` and `apply_update`.

    One instance serves every optimizer of a class, so it must keep no state in its attributes.

    Attributes:
        name: stored in `state_dict()`. Defaults to the class name.
        hyperparameter_class: declares the fields of each method's `hyperparameters` argument.
        sequence_names: the keys of the state's tensors. Each has the parameter's shape and is sharded like it.
        beta1_name: the hyperparameter that `betas[0]` sets. `betas[1]` sets `beta2`.
    """

    name: ClassVar[str]
    hyperparameter_class: ClassVar[type[IterateHyperparameters]] = IterateHyperparameters
    sequence_names: ClassVar[tuple[str, ...]] = ()
    beta1_name: ClassVar[str] = "momentum"

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        if reserved := [name for name in cls.sequence_names if name in RESERVED_STATE_KEYS]:
            raise TypeError(f"{cls.__name__}.sequence_names contains {reserved[0]!r}, which is a reserved state key")

    def init_state(self, weights: Tensor, hyperparameters: Any) -> Mapping[str, Any]:
        """Return one parameter's sequences and Python numbers. By default each sequence is a copy of `weights`."""
        return {name: weights.clone(memory_format=torch.contiguous_format) for name in self.sequence_names}

    @abstractmethod
    def compute_scalars(self, weights: Tensor, state: Any, hyperparameters: Any) -> tuple[Any, ...]:
        """Advance the numbers in one parameter's `state`, and return a tuple of Python numbers for `apply_update`.

        `state["step"]` counts from 1. Parameters with equal scalars are updated in the same call.
        """

    @abstractmethod
    def apply_update(self, update: Update, blocks: dict[str, list[Tensor]], scalars: Any, hyperparameters: Any) -> None:
        """Update `blocks["weights"]`, and `blocks[name]` for each sequence, in place. Each list has `count` views."""


class RuleHyperparameters(NamedTuple):
    direction: Any
    iterate: Any


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """A direction and an iterate. `fixed` holds hyperparameters that take precedence over the parameter group's."""

    direction: Direction
    iterate: Iterate
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if undeclared := [name for name in self.fixed if name not in self.declared_names]:
            raise TypeError(f"fixed contains {undeclared[0]!r}, which neither the direction nor the iterate declares")

    @property
    def hyperparameter_classes(self) -> tuple[type[Hyperparameters], type[Hyperparameters]]:
        return self.direction.hyperparameter_class, self.iterate.hyperparameter_class

    @cached_property
    def declared_names(self) -> frozenset[str]:
        return frozenset(name for cls in self.hyperparameter_classes for name in cls.field_names)

    @property
    def beta_names(self) -> tuple[str, ...]:
        """The hyperparameters that the group key "betas" sets. There are none if the rule declares `betas` itself."""
        return () if "betas" in self.declared_names else (self.iterate.beta1_name, "beta2")

    def build_hyperparameters(self, group: ParamGroup) -> RuleHyperparameters:
        betas = dict(zip(self.beta_names, map(float, group.get("betas", ())), strict=False))
        values = {**group, **betas, **self.fixed}
        return RuleHyperparameters(*(cls.from_mapping(values) for cls in self.hyperparameter_classes))

    def init_state(self, weights: Tensor, hyperparameters: RuleHyperparameters) -> ParamState:
        state = self.iterate.init_state(weights, hyperparameters.iterate)
        for name, value in state.items():
            if isinstance(value, Tensor) and (name not in self.iterate.sequence_names or value.shape != weights.shape):
                raise ValueError(
                    f"{self.iterate.name}.init_state returned the tensor {name!r} of shape {tuple(value.shape)}. Each"
                    f" tensor must be listed in sequence_names and have the weights' shape, {tuple(weights.shape)}"
                )
        return {"step": 0, "tiles": {}, **state}


class Rules(NamedTuple):
    matrix: UpdateRule
    fallback: UpdateRule
