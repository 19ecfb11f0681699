"""The memory that a run's weights, gradients and optimizer state will take, worked out without its data."""

from typing import Any

import torch

from optimizers.engine.optimizer import MatrixOptimizer
from runner.components import ComponentFactory
from runner.config import Config
from runner.data.pytree import list_tensors
from runner.train.experiment import is_fsdp_enabled
from runner.train.optimizer import build_optimizer


def estimate_memory_usage(config: Config, data_sizes: dict[str, Any], ranks: int) -> str:
    """`data_sizes` stand for what the data would tell the model."""
    model_arguments = data_sizes | {
        key: config.dataset[key] for key in ("context", "image_size") if key in config.dataset
    }
    recipe = ComponentFactory("model", config.model)
    with torch.device("meta"):
        model = recipe.build(**recipe.filter_kwargs(model_arguments)).to(
            torch.float64 if config.precision == "fp64" else torch.float32
        )
    optimizer = build_optimizer(ComponentFactory("optimizer", config.optimizer), config, model, group=None)
    trained = [p for p in model.parameters() if p.requires_grad]
    if isinstance(optimizer, MatrixOptimizer):
        partitioned_bytes = optimizer.state_bytes() - (replicated_bytes := optimizer.get_unpartitioned_state_bytes())
    else:
        for group in optimizer.param_groups:
            group["fused"] = None  # which the meta device lacks
        for p in trained:
            p.grad = torch.empty_like(p)
        getattr(optimizer, "train", dict)()
        optimizer.step()
        partitioned_bytes, replicated_bytes = 0, sum(tensor.nbytes for tensor in list_tensors(dict(optimizer.state)))
    shards = ranks if is_fsdp_enabled(config, ranks) else 1
    sizes = {
        "weights": sum(p.nbytes for p in model.parameters()) / shards,
        "gradients": sum(p.nbytes for p in trained) / shards,
        "optimizer state": partitioned_bytes / ranks + replicated_bytes / shards,
    }
    where = f" on each of {ranks} ranks under {config.parallel}" if ranks > 1 else ""
    return ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in sizes.items()) + where
