"""Shared by ddp_loop.py and fsdp_loop.py."""

from functools import partial

import torch
from torch import nn

from optimizers import FOAM, SFNorMuon
from optimizers.engine import shards


def check_bfloat16_against_float32(distribute_model):
    """`distribute_model(model)` shards the model, or returns the optimizer's `process_group`."""
    for optimizer_class in (SFNorMuon, partial(FOAM, check_every=2, block_size=8)):
        expected, actual = (
            train_and_resume(optimizer_class, distribute_model, dtype) for dtype in (torch.float32, torch.bfloat16)
        )
        torch.testing.assert_close(actual, [weights.bfloat16() for weights in expected], rtol=0, atol=0)


def train_and_resume(optimizer_class, distribute_model, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 13), nn.Linear(13, 7), nn.Linear(7, 2)).bfloat16().to(dtype)
    process_group = distribute_model(model)
    optimizer = optimizer_class(model, process_group=process_group)
    for step in range(6):
        for p in model.parameters():
            gradient = torch.randn(p.shape).bfloat16().to(dtype)
            p.grad = shards.from_local(shards.get_local_shard(gradient, p), p.shape, p)
        optimizer.step()
        if step == 2:
            optimizer.eval()
            state = optimizer.state_dict()
            state = state if process_group is None else optimizer.ranks.broadcast_object(state, source=0)
            optimizer = optimizer_class(model, process_group=process_group)
            optimizer.load_state_dict(state)
            optimizer.train()
    optimizer.eval()
    return [shards.to_full_tensor(p.detach()) for p in model.parameters()]
