"""One interface to what the runner needs from an optimizer beyond `step` and `param_groups`."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.engine import batch_norm, inspection
from optimizers.engine.iterates import has_average
from optimizers.engine.optimizer import MatrixOptimizer
from optimizers.engine.shards import is_sharded, to_local
from optimizers.numerics.cuda_graphs import GraphCache, upload_numbers
from optimizers.scaling import get_lr_factor
from runner.data.pytree import list_tensors, map_tensors
from runner.errors import UserError
from runner.tracking.damping_advice import get_damping_advice
from runner.train.sharding import shard_like


class OptimizerAdapter:
    """Serves any torch optimizer. With several ranks, every rank must call each method that reads the state."""

    predicts_state_bytes = False  # whether `get_state_bytes` is valid before the first step

    def __init__(self, optimizer: Any, model: nn.Module, uses_fsdp: bool) -> None:
        self.optimizer, self.model, self.uses_fsdp = optimizer, model, uses_fsdp
        has_modes = hasattr(optimizer, "eval") and hasattr(optimizer, "train")
        self.is_schedule_free: bool = getattr(optimizer, "schedule_free", has_modes)
        self.peak_lrs = [group["lr"] for group in optimizer.param_groups]
        self.initial_groups = [dict(group) for group in optimizer.param_groups]  # before any step or loaded state
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.graph_cache: GraphCache | None = None

    def enable_cuda_graphs(self) -> None:
        """Call it before the first step. From then on, `step` sees each group's "lr" as a 0-D float32 tensor."""
        device = self.optimizer.param_groups[0]["params"][0].device
        self.graph_cache = GraphCache(device, max_size=8)
        self.lr_buffer = torch.empty(len(self.peak_lrs), dtype=torch.float32, device=device)

    def take_step(self) -> None:
        if self.graph_cache is None:
            self.optimizer.step()
            return
        groups = self.optimizer.param_groups
        saved_values = [{key: group[key] for key in ("lr", "capturable") if key in group} for group in groups]
        upload_numbers([group["lr"] for group in groups], self.lr_buffer)
        for group, lr in zip(groups, self.lr_buffer, strict=True):
            group |= {"lr": lr, "capturable": True} if "capturable" in group else {"lr": lr}
        try:
            self.graph_cache.run_function(self._apply_gradients, [p.grad for group in groups for p in group["params"]])
        finally:  # so that a checkpoint does not depend on `cuda_graph`
            for group, values in zip(groups, saved_values, strict=True):
                group |= values

    def _apply_gradients(self, gradients: list[Tensor | None]) -> None:
        """`gradients` is an argument so that the graph's key has their addresses."""
        self.optimizer.step()

    def set_train_mode(self) -> None:
        if self.is_schedule_free:
            self.optimizer.train()

    def set_lr_factor(self, factor: float) -> None:
        for group, peak_lr in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak_lr * factor

    def get_initial_hyperparameters(self) -> list[dict[str, Any]]:
        """Return the numeric values of each group as the constructor set them."""
        return [{key: value for key, value in group.items() if _is_numeric(value)} for group in self.initial_groups]

    def restore_hyperparameters(self, changed_keys: set[str], saved_values: list[dict[str, Any]] | None) -> None:
        """After another run's state was loaded, restore the values in which this run's constructor differs from it.

        A group's other values may be state, such as a step count, and are kept.

        Args:
            changed_keys: the constructor's arguments that differ.
            saved_values: the other run's `get_initial_hyperparameters`, which formats 1 and 2 lack. They show the
                effect of an argument that the groups store under another name.
        """
        keys = {key for key in changed_keys if any(key in group for group in self.initial_groups)}
        if saved_values is None and keys != changed_keys:
            raise ValueError(f"it is of an earlier release, so optimizer.{min(changed_keys - keys)} cannot be changed")
        for saved, current in zip(saved_values or [], self.get_initial_hyperparameters(), strict=False):
            keys.update(key for key, value in current.items() if saved.get(key) != value)
        for group in self.optimizer.param_groups:
            params = set(group["params"])  # a loaded state may have its own routing, and so other groups
            source = max(
                self.initial_groups,
                key=lambda other: (
                    other.get("matrix") == group.get("matrix"),
                    len(params.intersection(other["params"])),
                ),
            )
            group.update({key: source[key] for key in keys & source.keys()})

    def get_routing(self) -> dict[str, Any]:
        """Return the `Route` of each parameter by name, or {} if the optimizer does not route parameters."""
        return {}

    def get_state_bytes(self) -> int:
        """Return the size of this rank's state."""
        return sum(to_local(tensor).nbytes for tensor in list_tensors(dict(self.optimizer.state)))

    def get_metrics(self) -> dict[str, float]:
        metrics = self.optimizer.metrics() if hasattr(self.optimizer, "metrics") else {}
        return {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}

    def get_stepped_weights(self, param: Tensor) -> Tensor:
        """Return this rank's shard of the tensor that a step's update is added to, without a copy."""
        return to_local(param).detach()

    def get_z_decays(self) -> dict[Tensor, float]:
        """See `inspection.compute_z_decays`."""
        return {}

    def get_factor_stats(self) -> list[Any] | None:
        """Return the statistics of the Kronecker factors if the last step checked them, and otherwise None."""
        return self.optimizer.factor_stats() if getattr(self.optimizer, "just_checked", False) else None

    def get_damping_advice(self, factor_stats: list[Any]) -> str | None:
        return None

    def use_eval_weights(self, batches: Iterable[Any], forward: batch_norm.Forward) -> AbstractContextManager[Any]:
        """Within the context, the model holds the weights to evaluate and export: x for a schedule-free method.

        BatchNorm's statistics are recomputed for x by calling `forward` on `batches`. The caller restores the buffers.
        """
        return self._use_averaged_weights(batches, forward) if self.is_schedule_free else nullcontext()

    @contextmanager
    def _use_averaged_weights(self, batches: Iterable[Any], forward: batch_norm.Forward) -> Iterator[None]:
        # In other packages `train()` recovers y by interpolation, which has rounding error, so restore it from a copy.
        with preserve_tensors([p for p in self.model.parameters() if p.requires_grad]):
            self.optimizer.eval()
            try:
                batch_norm.recompute_statistics(self.model, batches, forward)
                yield
            finally:
                self.optimizer.train()

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        if self.uses_fsdp and any(t.numel() > 1 and not is_sharded(t) for t in list_tensors(state["state"])):
            raise UserError("this optimizer's state has plain tensors, which may differ by rank. Use parallel=ddp")
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` holds full tensors, also under FSDP."""
        if self.uses_fsdp:
            params = [p for group in self.optimizer.param_groups for p in group["params"]]
            local_states = {
                index: map_tensors(partial(shard_like, param=params[index]), param_state)
                for index, param_state in state["state"].items()
            }
            state = state | {"state": local_states}
        self.optimizer.load_state_dict(state)


class MatrixOptimizerAdapter(OptimizerAdapter):
    """Serves the optimizers of this project, which route, average and shard by themselves."""

    optimizer: MatrixOptimizer
    predicts_state_bytes = True

    def enable_cuda_graphs(self) -> None:
        self.optimizer.cuda_graph = self.optimizer.executor.captures = True

    def get_routing(self) -> dict[str, Any]:
        return self.optimizer.routing()

    def get_state_bytes(self) -> int:
        return self.optimizer.state_bytes()

    def get_stepped_weights(self, param: Tensor) -> Tensor:
        state = self.optimizer.state.get(param, {})
        return state["z"] if has_average(state) else super().get_stepped_weights(param)

    def get_z_decays(self) -> dict[Tensor, float]:
        return inspection.compute_z_decays(self.optimizer.get_plan(), self.optimizer.state)

    def get_damping_advice(self, factor_stats: list[Any]) -> str | None:
        return get_damping_advice(factor_stats, self.optimizer.param_groups[0])

    def use_eval_weights(self, batches: Iterable[Any], forward: batch_norm.Forward) -> AbstractContextManager[Any]:
        return self.optimizer.averaged(batches, model=self.model, forward=forward)

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        for param_state in state["state"].values():
            param_state.pop("y", None)  # in train mode it duplicates the model's weights
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
        # The state restores its saved routing, which may have other parameter groups.
        lr, fallback_lr = self.optimizer.defaults["lr"], self.optimizer.defaults["fallback_lr"]
        self.peak_lrs = [
            (lr if group["matrix"] or fallback_lr is None else fallback_lr) * get_lr_factor(group)
            for group in self.optimizer.param_groups
        ]


def _is_numeric(value: Any) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    return all(item is None or isinstance(item, int | float) for item in values)


def create_adapter(optimizer: torch.optim.Optimizer, model: nn.Module, uses_fsdp: bool) -> OptimizerAdapter:
    adapter_class = MatrixOptimizerAdapter if isinstance(optimizer, MatrixOptimizer) else OptimizerAdapter
    return adapter_class(optimizer, model, uses_fsdp)


@contextmanager
def preserve_tensors(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restore the values of `tensors` in place on exit."""
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        batch_norm.restore_buffers(copies)
