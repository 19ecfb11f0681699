"""`torch.optim.Muon` for the hidden matrices and fused AdamW for the rest, as one optimizer for benchmarks."""

from typing import Any

import torch


class TorchMuon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float, **ignored: Any) -> None:
        hidden, others = ([p for g in groups if g["matrix"] == matrix for p in g["params"]] for matrix in (True, False))
        super().__init__([*hidden, *others], {"lr": lr})
        self.optimizers = [
            torch.optim.Muon(hidden, lr, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, lr, fused=True),
        ]
        self.param_groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()
