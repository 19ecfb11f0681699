"""A model that release 0.1.0 routed differently, and gradients for it. tests/formatN/states hold its states."""

import torch
from torch import nn

FORMAT1_OPTIONS = {
    "SFNorMuon": {"warmup_steps": 2, "fallback_lr": 0.003, "matmul_dtype": torch.float64},
    "FOAM": {"check_every": 2, "block_size": 5, "eps": 1e-3, "max_eps": 1e-2, "fallback": ["hidden"]},
    "SOAP": {"check_every": 2},
    "Muon": {},
    "SFAdamW": {},
}
FORMAT2_OPTIONS = FORMAT1_OPTIONS | {
    "SFFOAM": {"check_every": 2, "warmup_steps": 2},
    "AMUSE": {"warmup_steps": 2, "matmul_dtype": torch.float64},
    "KLSOAP": {"check_every": 2},
    "AdEMAMix": {},
    "NorMuon": {},
    "Shampoo": {"check_every": 2, "eps": 1e-3},
}


class ReroutedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(7, 4), nn.Linear(4, 4)
        self.experts, self.up = nn.Parameter(torch.empty(2, 4, 3)), nn.ConvTranspose1d(4, 3, 2)
        self.lm_head, self.value_head = nn.Linear(4, 7), nn.Linear(4, 2)
        self.double()
        for p in self.parameters():
            p.data = generate_values(p, 0)


def generate_values(like, step):
    return (torch.arange(like.numel(), dtype=torch.float64) ** 2 * (step + 0.7)).sin().view(like.shape)


def run_steps(model, optimizer, steps):
    for step in steps:
        for p in model.parameters():
            p.grad = generate_values(p, step)
        optimizer.step()
    return model.state_dict()
