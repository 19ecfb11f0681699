"""Checks on the module that an optimizer trains: parameters that no group contains, and BatchNorm layers."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from optimizers.engine import batch_norm
from optimizers.engine.routing import find_routed_module
from optimizers.engine.rule import ParamGroup
from optimizers.numerics.torch_private import list_modules_and_parameters


class ModelMonitor:
    def __init__(self, model: nn.Module | None = None) -> None:
        """`model` is the module that was passed to the optimizer, if any."""
        self.model = model
        # These are never reported, because a parameter may be removed from its group on purpose.
        self.initial_params = frozenset(() if model is None else model.parameters())
        self.eval_mode_modules: Sequence[nn.Module] = ()  # at the last step

    def find_model(self, groups: list[ParamGroup]) -> nn.Module | None:
        """Return `model`, or else the module from which `route` built `groups`."""
        first_param = next((param for group in groups for param in group["params"]), None)
        return self.model if self.model is not None or first_param is None else find_routed_module(first_param)

    def inspect_model(self, groups: list[ParamGroup], grouped_params: Collection[Tensor]) -> None:
        """Record which modules are in eval mode, and raise if a parameter that was added later is in no group."""
        if (model := self.find_model(groups)) is None:
            return
        modules, params = list_modules_and_parameters(model)
        self.eval_mode_modules = [module for module in modules if not module.training]
        if self.model is None:  # another optimizer may train the remaining parameters of a routed module
            return
        added = set(params).difference(self.initial_params, grouped_params)
        if untrained := {param for param in added if param.requires_grad and param.grad is not None}:
            first, *others = (name for name, param in model.named_parameters() if param in untrained)
            raise RuntimeError(
                f"{first}{f' (and {len(others)} more)' if others else ''} joined the module after the optimizer was"
                " built, and would never be updated. Build the optimizer after changing the module,"
                " or pass the new parameters to optimizer.add_param_group"
            )

    def check_no_running_statistics(self, model: nn.Module) -> None:
        """Raise ValueError if `model` has a layer that updated its running statistics during training."""
        if layers := set(batch_norm.find_training_layers(model)).difference(self.eval_mode_modules):
            name = next(name for name, module in model.named_modules() if module in layers)
            raise ValueError(
                f"the running statistics of layer {name!r} do not fit the averaged weights. Pass `batches` of training"
                " data to recompute them: optimizer.averaged(batches) or optimizer.eval(batches)"
            )
