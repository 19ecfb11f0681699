"""The rows of layers.jsonl: statistics of each weight matrix at one step, from its change under any optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor

from optimizers.engine.layout import MAX_KERNEL_SIZE, is_matrix, squeeze_shape
from optimizers.engine.shards import from_local, to_full_tensor, to_local
from runner.runs.records import LayerRecord
from runner.train.trainer import Trainer

MAX_DEVICE_COPY_BYTES = 2**29  # further copies of the weights go to host memory
MAX_STACK_BYTES = 2**25  # a larger matrix is a stack by itself
POWER_ROUND_COUNT = 4  # each takes an 8th power; a spectral norm's relative error is then at most ln(size) / (2·8⁴)

type Stack = tuple[Tensor, ...]  # parameters of one shape, which share each kernel launch


@contextmanager
def trace_layers(trainer: Trainer) -> Iterator[list[LayerRecord]]:
    """Enclose one step. If it is due, the yielded list gets its rows on exit, on rank 0. Every rank must call it."""
    rows: list[LayerRecord] = []
    interval, adapter = trainer.config.diagnostics.every, trainer.optimizer_adapter
    if not interval or (trainer.step + 1) % interval or not (trainer.world.is_main_process or trainer.uses_fsdp):
        yield rows
        return
    names = {p: name for name, p in trainer.model.named_parameters() if p.requires_grad and is_matrix(p) and p.numel()}
    stacks = _group_by_shape(names)
    previous_weights, copied_bytes = [], 0
    for stack in stacks:
        previous_weights.append(torch.stack([*map(adapter.get_stepped_weights, stack)]))
        copied_bytes += previous_weights[-1].nbytes
        if copied_bytes > MAX_DEVICE_COPY_BYTES:
            previous_weights[-1] = previous_weights[-1].cpu()

    gradient_squares: list[Tensor] = []
    stepped_params: set[Tensor] = set()

    def measure_gradients(*_: Any) -> None:
        gradient_squares[:] = map(_sum_gradient_squares, stacks)
        stepped_params.update(param for param in names if param.grad is not None)

    with ExitStack() as exit_stack:
        if isinstance(trainer.optimizer, torch.optim.Optimizer) and not (adapter.needs_closure or adapter.graph_cache):
            # An optimizer may overwrite the gradients, as the reference implementation of Muon does.
            exit_stack.enter_context(trainer.optimizer.register_step_pre_hook(measure_gradients))
        yield rows
    if not gradient_squares:
        measure_gradients()

    tables = [_measure_stack(trainer, *item) for item in zip(stacks, previous_weights, gradient_squares, strict=True)]
    if tables and trainer.world.is_main_process:
        values = dict(zip(chain(*stacks), torch.cat(tables).tolist(), strict=True))  # the only read from the device
        z_decays = adapter.get_z_decays()
        for param, name in names.items():
            rows.append(row := _build_row(trainer.step, name, param.numel(), *values[param]))
            if param in z_decays and param in stepped_params:
                row["alignment"] = _compute_alignment(row, z_decays[param])


def _group_by_shape(params: Iterable[Tensor]) -> list[Stack]:
    """The shapes are global, so all FSDP ranks get the same stacks."""
    groups = defaultdict(list)
    for param in params:
        groups[param.shape, param.dtype.itemsize].append(param)
    return [
        stack
        for (shape, item_size), group in groups.items()
        for stack in batched(group, max(1, MAX_STACK_BYTES // (shape.numel() * item_size)))
    ]


@torch.no_grad()
def _sum_gradient_squares(stack: Stack) -> Tensor:
    gradients = torch.stack(
        [torch.zeros_like(to_local(p)) if p.grad is None else to_local(p.grad).to_dense() for p in stack]
    )
    return _sum_products(gradients, gradients)


def _measure_stack(trainer: Trainer, stack: Stack, weights: Tensor, gradient_squares: Tensor) -> Tensor:
    """Return a row of `_build_row`'s last five arguments for each parameter, on the device.

    `weights`, from before the step, and `gradient_squares` cover only this rank's shards.
    """
    weights = weights.to(gradient_squares.device)
    updates = torch.stack([*map(trainer.optimizer_adapter.get_stepped_weights, stack)]).sub_(weights)
    pairs = (updates, updates), (weights, weights), (weights, updates)
    sums = torch.stack([*(_sum_products(*pair) for pair in pairs), gradient_squares], dim=1)
    if trainer.uses_fsdp:
        sums = trainer.world.all_reduce_tensor(sums)
        updates = torch.stack([to_full_tensor(from_local(u, p.shape, p)) for u, p in zip(updates, stack, strict=True)])
    if not trainer.world.is_main_process:
        return sums
    updates.div_(sums[:, 0].sqrt().view(-1, *[1] * stack[0].ndim)).nan_to_num_(0, 0, 0)  # `eigvalsh` raises on NaN
    return torch.column_stack([sums, compute_spectral_norms(updates)])


def _build_row(
    step: int,
    name: str,
    element_count: int,
    update_square: float,
    weight_square: float,
    dot_product: float,
    gradient_square: float,
    spectral_fraction: float,
) -> LayerRecord:
    """A square is a squared Frobenius norm. `spectral_fraction` is the update's spectral over its Frobenius norm."""
    return LayerRecord(
        step=step,
        name=name,
        weight_rms=math.sqrt(weight_square / element_count),
        gradient_rms=math.sqrt(gradient_square / element_count),
        update_rms=math.sqrt(update_square / element_count),
        update_spectral_norm=spectral_fraction * math.sqrt(update_square),
        update_stable_rank=_divide_or_nan(1, spectral_fraction**2),
        update_weight_cosine=_divide_or_nan(dot_product, math.sqrt(weight_square * update_square)),
    )


def compute_spectral_norms(tensors: Tensor) -> Tensor:
    """Return the largest singular value of each `tensors[i]`: a matrix, a flattened kernel, or experts' matrices."""
    sizes = squeeze_shape(tensors.shape[1:])
    has_experts = len(sizes) == 3 and min(sizes[1:]) > MAX_KERNEL_SIZE
    matrices = tensors.reshape((-1, *sizes[1:]) if has_experts else (len(tensors), sizes[0], -1))
    gram = matrices @ matrices.mT if matrices.shape[1] < matrices.shape[2] else matrices.mT @ matrices
    eigenvalues = torch.linalg.eigvalsh(gram) if gram.is_cpu else estimate_largest_eigenvalues(gram)
    return eigenvalues.reshape(len(tensors), -1).amax(dim=1).sqrt()


def estimate_largest_eigenvalues(gram: Tensor) -> Tensor:
    """Average the eigenvalues of each matrix, weighted by a high power of themselves. A GPU's `eigvalsh` is slow."""
    power, tiny = gram, torch.finfo(gram.dtype).tiny
    for _ in range(POWER_ROUND_COUNT):
        power = torch.linalg.matrix_power(power / torch.linalg.matrix_norm(power, keepdim=True).clamp_min(tiny), 8)
    return _sum_products(power, gram) / power.diagonal(dim1=1, dim2=2).sum(dim=1).clamp_min(tiny)


def _sum_products(left: Tensor, right: Tensor) -> Tensor:
    """On a CPU, `sum` keeps the digits that `vector_norm` and `dot` lose on a large float32 tensor."""
    return (left * right).flatten(1).sum(dim=1)


def _compute_alignment(row: LayerRecord, decay: float) -> float:
    """Return cos(U, z) for the step z' = (1 − decay)·z − r·U, where r·U = −(update + decay·z)."""
    update, decay_term, cosine = row["update_rms"], decay * row["weight_rms"], row["update_weight_cosine"]
    squared_rms = update * update + 2 * cosine * update * decay_term + decay_term * decay_term
    return -(cosine * update + decay_term) / math.sqrt(squared_rms) if squared_rms > 0 else math.nan


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
