"""`MatrixOptimizer`: the `torch.optim.Optimizer` interface over the other modules of the engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn

from optimizers.engine import averaging, batch_norm, format1, inspection
from optimizers.engine.batch_norm import Forward, SavedBuffers
from optimizers.engine.edits import EditDetector
from optimizers.engine.executor import Executor
from optimizers.engine.groups import ParamRegistry, apply_width_ratio, build_defaults, set_fallback_lr, validate_group
from optimizers.engine.iterates import ScheduleFree, has_average
from optimizers.engine.layout import LAYOUT_DEFAULTS
from optimizers.engine.master_weights import validate_dtype
from optimizers.engine.model_monitor import ModelMonitor
from optimizers.engine.plan import PartitionPlan, compute_signature
from optimizers.engine.ranks import Ranks
from optimizers.engine.routing import merge_groups_by_role, route, validate_routing
from optimizers.engine.rule import ParamGroup, Rules, UpdateRule
from optimizers.engine.stacks import Stack, build_stacks
from optimizers.engine.state_dict import FORMAT, match_groups, move_state_to_param, pack_state, unpack_state
from optimizers.engine.step import Step
from optimizers.numerics import cuda_graphs
from optimizers.numerics.precision import use_exact_arithmetic
from optimizers.numerics.torch_private import disable_compile, list_fully_sharded_modules, unwrap_compiled

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


class Options(TypedDict, total=False):
    """The keyword arguments of `MatrixOptimizer` that every built-in optimizer forwards."""

    fallback_lr: float | None
    fallback: Sequence[str]
    transposed: Sequence[str]
    split: Mapping[str, int] | None
    maximize: bool
    matmul_dtype: torch.dtype | str | None
    process_group: "torch.distributed.ProcessGroup | None"
    compile: bool
    cuda_graph: bool


class MatrixOptimizer(torch.optim.Optimizer):
    """Applies `matrix_rule` to hidden weight matrices and `fallback_rule` to all other tensors.

    A subclass sets those two attributes, and needs no constructor. docs/new-optimizer.md is the guide.

    Args:
        params: a module, whose tensors are routed by role, or parameters or groups, which are routed by shape
            unless a group sets "matrix".
        routing: "all" gives every tensor the matrix rule.
        fallback_lr: the fallback's learning rate. None is `lr`.
        fallback, transposed, split: corrections to a module's routing; see `route`.
        maximize: negates the gradients.
        matmul_dtype: forces the precision of matrix products. None chooses the fastest that is safe on the device.
        process_group: distributes the matrix rule's blocks over these ranks, whose gradients must be equal (DDP).
        compile: between checks, runs each stack's update as one graph of `torch.compile`.
        cuda_graph: between checks, replays each stack's update as a CUDA graph. It needs one rank, and gradients
            that keep their addresses, as under `zero_grad(set_to_none=False)`.
        hyperparameters: values for the fields that the directions and iterates declare.

    Example:
        >>> from optimizers import SF_ADAMW_FALLBACK, Direction
        >>> class Sign(Direction):
        ...     def compute_update(self, inputs, hyperparameters):
        ...         return inputs.gradient.sign()
        >>> class SFSign(MatrixOptimizer):
        ...     matrix_rule = UpdateRule(Sign(), ScheduleFree())
        ...     fallback_rule = SF_ADAMW_FALLBACK
        >>> optimizer = SFSign(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), lr=0.003, warmup_steps=100)
        >>> [route.rule for route in optimizer.routing().values()]
        ['Sign', 'SF-AdamW', 'SF-AdamW', 'SF-AdamW']
    """

    matrix_rule: ClassVar[UpdateRule]
    fallback_rule: ClassVar[UpdateRule]
    # These attributes, the cached properties and the stacks are not pickled.
    _plan: PartitionPlan | None = None
    _training_buffers: SavedBuffers = ()  # BatchNorm's statistics for y, while the model holds those for x

    def __init__(
        self,
        params: Params,
        *,
        routing: str = "hidden",
        fallback_lr: float | None = None,
        fallback: Sequence[str] = (),
        transposed: Sequence[str] = (),
        split: Mapping[str, int] | None = None,
        maximize: bool = False,
        matmul_dtype: torch.dtype | str | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        compile: bool = False,
        cuda_graph: bool = False,
        **hyperparameters: Any,
    ) -> None:
        self.param_registry = ParamRegistry()
        self.ranks = Ranks(process_group)
        self.compile, self.cuda_graph = compile, cuda_graph
        self.channels_last_params: set[Tensor] = set()  # as they were added, since the order of their state is fixed
        self.just_checked = False  # whether the last step changed `factor_stats()`
        self.routing_arguments = {"fallback": fallback, "routing": routing}
        validate_routing(routing)
        if isinstance(params, nn.Module):
            model = unwrap_compiled(params)
            self.monitor = ModelMonitor(model)
            groups = route(model, fallback=fallback, transposed=transposed, split=split, routing=routing)
            params = merge_groups_by_role(groups, model)
        elif fallback or transposed or split:
            raise ValueError(
                "fallback, transposed and split contain parameter names, so they require a module."
                ' In a parameter group, set "matrix": False, "transposed": True or "split": 3'
            )
        defaults = build_defaults(type(self).__name__, self.rules, hyperparameters)
        defaults.pop("matmul_dtype", None)  # a direction may declare it, but the value is the argument's
        defaults |= {"matrix": True if routing == "all" else None, **LAYOUT_DEFAULTS}
        defaults |= {"fallback_lr": fallback_lr, "maximize": maximize, "matmul_dtype": matmul_dtype}
        method = f"{self.matrix_rule.direction.name}, {self.matrix_rule.iterate.name}"
        defaults |= {"method": method, "format": FORMAT, "frozen": ""}
        validate_group(defaults, self.rules)
        super().__init__(params, defaults)
        plan = self._build_plan(self.param_groups)  # rejects an unsupported tensor before any step
        devices = {info.param.device for info in plan.param_infos}
        if cuda_graph and (plan.ranks.count > 1 or not all(map(cuda_graphs.can_capture, devices))):
            raise ValueError("cuda_graph=True needs one rank, and parameters on a GPU")

    def add_param_group(self, param_group: ParamGroup) -> None:
        if "lr" in param_group:  # a group's explicit lr applies to both rules
            param_group.setdefault("fallback_lr", None)
        other_groups = self.param_groups
        self.param_groups = []  # torch would reject a group without names beside one with names
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = other_groups
        params = param_group["params"]
        if not {param for group in other_groups for param in group["params"]}.isdisjoint(params):
            raise ValueError("some parameters appear in more than one parameter group")
        validate_group(param_group, self.rules)
        apply_width_ratio(param_group, self.matrix_rule.direction)
        for param in params:
            if param.requires_grad:
                validate_dtype(param)
            if not param.is_contiguous() and param.is_contiguous(memory_format=torch.channels_last):
                self.channels_last_params.add(param)
        param_group.setdefault("param_names", [""] * len(params))
        self.param_registry.register_group(param_group)
        set_fallback_lr(param_group)
        param_group["train_mode"] = not other_groups or self.training
        other_groups.append(param_group)

    @property
    def rules(self) -> Rules:
        return Rules(self.matrix_rule, self.fallback_rule)

    @property
    def schedule_free(self) -> bool:
        return any(isinstance(rule.iterate, ScheduleFree) for rule in self.rules)

    @property
    def training(self) -> bool:
        return self.param_groups[0]["train_mode"]

    @cached_property
    def monitor(self) -> ModelMonitor:
        return ModelMonitor()

    @cached_property
    def edit_detector(self) -> EditDetector:
        return EditDetector(self.executor)

    @cached_property
    def executor(self) -> Executor:
        return Executor(self.compile, self.cuda_graph)

    def get_plan(self) -> PartitionPlan:
        """Return the partition plan, with the groups' current hyperparameters.

        If the parameters have changed, rebuild it and move their state to match.
        """
        if self._plan and self._plan.signature == compute_signature(self.param_groups):
            self._plan.read_groups(self.param_groups)
            return self._plan
        self.param_registry.align_lists(self.param_groups, self.monitor.model)
        for info in self._plan.param_infos if self._plan else []:
            if info.param not in self.param_registry or info.param.shape != info.stored_shape:
                self.state.pop(info.param, None)  # a resized tensor restarts at step 1
        for param, state in self.state.items():
            move_state_to_param(state, param)
        return self._set_plan(self._build_plan(self.param_groups))

    def _build_plan(self, groups: list[ParamGroup]) -> PartitionPlan:
        infos = self._plan.param_infos if self._plan else []
        started = [info for info in infos if "step" in self.state.get(info.param, ())]
        owners = {info.param: [block.owner for block in info.blocks] for info in started}
        return PartitionPlan(groups, self.rules, self.ranks, owners, self.channels_last_params, self.compile)

    def _set_plan(self, plan: PartitionPlan) -> PartitionPlan:
        self._plan = plan
        self._stacks: list[Stack] = build_stacks(plan.param_infos)
        return plan

    @disable_compile  # the step branches on host state; `compile=True` compiles its tensor work
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None and self.training else None
        if not self.training:  # the closure may have changed the mode too
            raise RuntimeError("step() was called in eval mode: call optimizer.train() first")
        plan = self.get_plan()
        self.monitor.inspect_model(self.param_groups, self.param_registry)
        if self.schedule_free:
            self.edit_detector.begin_step(plan)
        try:
            with torch.no_grad(), use_exact_arithmetic():
                step = Step(plan, self._stacks, self.state, self.executor)
                step.update_weights()
        finally:
            self._record_edit_baseline()
        self.just_checked = step.is_check and hasattr(self, "factor_stats")
        return loss

    def _record_edit_baseline(self) -> None:
        if self.schedule_free:
            self.edit_detector.record_baseline(param for param, state in self.state.items() if has_average(state))

    def eval(
        self,
        batches: Iterable[Any] | None = None,
        *,
        model: nn.Module | None = None,
        forward: Forward | None = None,
        keep_statistics: bool = False,
    ) -> None:
        """Copy the averaged weights x into the model, if the method is schedule-free.

        Args:
            batches: training batches, from which BatchNorm's statistics are recomputed at x. Each is the model's
                input, a sequence that starts with it, or a mapping of keyword arguments. Required if the model has
                BatchNorm layers that train.
            model: required with `batches`, unless the optimizer was given the module.
            forward: runs the model on one batch of any other type.
            keep_statistics: allows such a model without `batches`, for a caller that loads or recomputes the
                statistics itself.
        """
        model = self.monitor.find_model(self.param_groups) if model is None else model
        if batches is not None and model is None:
            raise ValueError("to recompute BatchNorm's statistics, give the optimizer the module, or pass model=")
        plan, was_training = self.get_plan(), self.training
        if was_training and self.schedule_free:
            has_started = any(has_average(state) and state["s"] for state in self.state.values())  # else x equals y
            if has_started and batches is None and model is not None and not keep_statistics:
                self.monitor.check_no_running_statistics(model)
            self.edit_detector.check_edits(plan)
        try:
            averaging.swap_in_averaged_weights(self.state)
            self._set_mode(training=False)
            if batches is not None and model is not None and self.schedule_free:
                saved_buffers = batch_norm.recompute_statistics(model, batches, forward)
                self._training_buffers = self._training_buffers or saved_buffers
        except BaseException:
            if was_training:  # never leave x with the statistics of y
                self._restore_train_mode()
            raise

    def train(self) -> None:
        """Restore y and its BatchNorm statistics bit for bit. Weights that were loaded in eval mode replace y."""
        if not self.training:
            if averaging.reset_replaced_weights(self.get_plan(), self.state):
                self._training_buffers = ()
            self._restore_train_mode()

    def _restore_train_mode(self) -> None:
        self.get_plan()
        averaging.restore_training_weights(self.state)
        batch_norm.restore_buffers(self._training_buffers)
        self._training_buffers = ()
        self._set_mode(training=True)
        self._record_edit_baseline()

    def _set_mode(self, training: bool) -> None:
        # An open autocast scope, and FSDP after a forward pass, would keep using cached copies of the other weights.
        torch.clear_autocast_cache()
        if self._plan and self._plan.is_sharded:
            for module in list_fully_sharded_modules():
                module.reshard()
        for group in self.param_groups:
            group["train_mode"] = training

    @contextmanager
    def averaged(
        self, batches: Iterable[Any] | None = None, *, model: nn.Module | None = None, forward: Forward | None = None
    ) -> Iterator[None]:
        """Within the scope, the model holds the weights to evaluate and export, as after `eval`.

        If the optimizer was in train mode, y is restored on exit, even if the weights were modified in the scope.
        """
        was_training = self.training
        try:
            self.eval(batches, model=model, forward=forward)
            yield
        finally:
            if was_training:
                self._restore_train_mode()
            else:
                self.eval(keep_statistics=True)

    def routing(self) -> inspection.Routing:
        """Return each tensor's rule, and the matrices that it is viewed as."""
        return inspection.build_routing(self.get_plan())

    def state_bytes(self) -> int:
        """Return the size that this rank's state will have, without allocating it."""
        return inspection.count_state_bytes(self.get_plan(), include_matrix_state=True)

    def get_unpartitioned_state_bytes(self) -> int:
        """Return the part of `state_bytes` that has no owner rank: sequences, master weights and elementwise state."""
        return inspection.count_state_bytes(self.get_plan(), include_matrix_state=False)

    def metrics(self) -> dict[str, float]:
        """Return values to log. Synchronizes with the device; every rank must call it."""
        return averaging.compute_metrics(self.get_plan(), self.state)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it. Under DDP rank 0 gets the full state, and under FSDP each rank gets DTensors."""
        self.get_plan()  # aligns the groups' lists before torch copies them

        def pack_hook(optimizer: Any, torch_state_dict: dict[str, Any]) -> dict[str, Any]:
            return pack_state(torch_state_dict, self.get_plan(), self.state)

        with self.register_state_dict_post_hook(pack_hook, prepend=True):  # the user's hooks see the result
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a state from any release, device and number of ranks.

        torch's implementation would load every block on every rank, and corrupts values that are not tensors. So it
        receives only the groups, between two hooks that run after the user's pre-hooks and before their post-hooks.
        """
        unpacked: list[Any] = []

        def unpack_hook(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
            if any(group.get("method") != self.defaults["method"] for group in saved["param_groups"]):
                raise ValueError(f"this state was not saved by {type(self).__name__}")
            self.get_plan()
            model = self.monitor.model
            if "format" not in saved["param_groups"][0]:
                saved = format1.upgrade_state_dict(saved, self.param_groups, model, **self.routing_arguments)
            groups = match_groups(saved["param_groups"], self.param_groups, match_by_name=model is not None)
            plan = self._build_plan(groups)
            unpacked.extend([plan, unpack_state(saved, groups, plan)])
            self.param_groups = groups  # the first modification, after all validation
            pairs = zip(groups, saved["param_groups"], strict=True)
            return {"state": {}, "param_groups": [group | {"params": source["params"]} for group, source in pairs]}

        def install_hook(optimizer: Any) -> None:
            plan, states = unpacked
            for group in self.param_groups:
                self.param_registry.register_group(group)
            self._set_plan(plan)
            self.state.update(states)
            self.edit_detector = EditDetector(self.executor, max((s["step"] for s in states.values()), default=0))
            self._training_buffers = ()

        with (
            self.register_load_state_dict_pre_hook(unpack_hook),
            self.register_load_state_dict_post_hook(install_hook, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        names = ["param_registry", "channels_last_params", "ranks", "compile", "cuda_graph"]
        names += ["just_checked", "routing_arguments"]
        return super().__getstate__() | {name: getattr(self, name) for name in names}
