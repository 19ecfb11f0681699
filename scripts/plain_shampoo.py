"""Shampoo as a loop over blocks in float32: the benchmarks' baseline if no other implementation is given."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optimizers.numerics.linalg import eigh


class PlainShampoo(torch.optim.Optimizer):
    """With `optimizers.Shampoo`'s defaults, on matrices."""

    def __init__(self, params: Iterable[Tensor], lr: float = 2e-3) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in group["params"]:
                for index, (weights, gradient) in enumerate(zip(_split_blocks(p), _split_blocks(p.grad), strict=True)):
                    update = _compute_update(gradient, self.state[p].setdefault(index, {}))
                    weights.mul_(1 - group["lr"] * 4.2e-4).add_(update, alpha=-group["lr"])


def _split_blocks(matrix: Tensor) -> list[Tensor]:
    return [block for rows in matrix.split(1024) for block in rows.split(1024, dim=1)]


def _compute_eigh(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Retries in float64 after a failure, as the other implementations do."""
    (values,), (vectors,), (succeeded,) = eigh(factor[None])
    if not succeeded:
        raise RuntimeError("PlainShampoo diverged: the eigendecomposition of a factor failed")
    return values, vectors


def _compute_update(g: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(t=0, m=torch.zeros_like(g), v=torch.zeros_like(g), factors=[g.new_zeros(n, n) for n in g.shape])
    t = state["t"] = state["t"] + 1
    for factor, x in zip(state["factors"], (g, g.T), strict=True):
        factor.addmm_(x, x.T, beta=0.995, alpha=0.005)
    m = state["m"].lerp_(g, 0.05) / (1 - 0.95**t)
    adam = m / (state["v"].lerp_(g * g, 0.005) / (1 - 0.995**t)).sqrt_().add_(1e-9)
    if t % 20 == 0:
        spectra = [_compute_eigh(factor / (1 - 0.995**t)) for factor in state["factors"]]
        state["roots"] = [(q * (d - d.min().clamp_max(0) + 1e-9).rsqrt()) @ q.T for d, q in spectra]
    if "roots" not in state:
        return adam
    step = state["roots"][0] @ m @ state["roots"][1]
    return step.mul_(adam.norm() / (step.norm() + 1e-16))
