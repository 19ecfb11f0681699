"""Run by torchrun, from test_ranks.py. Compares optimizers that have a process group with one process."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group is created, so that the group can be freed

from optimizers import FOAM, SOAP, SFNorMuon
from optimizers.engine import ranks
from runner.data.pytree import list_tensors
from tests.optimizers.engine.distributed_bfloat16 import check_bfloat16_against_float32
from tests.optimizers.helpers import GUIDE_OPTIMIZERS

OPTIMIZERS = {
    "SFNorMuon": SFNorMuon,
    "FOAM": partial(FOAM, check_every=2, block_size=8),
    "SOAP": SOAP,
} | GUIDE_OPTIMIZERS


def run_steps(name, process_group):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(12, 12) for _ in range(9))).double()
    model[0].requires_grad_(False)
    optimizer = OPTIMIZERS[name](model.parameters(), process_group=process_group)
    for step in range(9):
        for index, p in enumerate(model.parameters()):
            p.grad = torch.randn_like(p) if p.requires_grad and (step + index) % 5 else None
        optimizer.step()
    return model, optimizer


def measure_state_bytes(optimizer):
    return sum(tensor.nbytes for tensor in list_tensors(dict(optimizer.state)))


def check_optimizer(name):
    (model, distributed), (expected, single) = (run_steps(name, group) for group in (dist.group.WORLD, None))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)
    assert measure_state_bytes(distributed) == distributed.state_bytes()
    if name == "FOAM":
        assert distributed.state_bytes() == pytest.approx(measure_state_bytes(single) / 2, rel=0.05)
        assert [f.refreshes for f in distributed.factor_stats()] == [f.refreshes for f in single.factor_stats()]
    state = distributed.state_dict()
    if dist.get_rank() == 0 or name == "SignDescent":  # a stateless direction has no blocks that a rank could lack
        single.load_state_dict(state)
    else:
        with pytest.raises(ValueError, match="load rank 0's state_dict"):
            single.load_state_dict(state)
    print(name, "agrees", flush=True)


def main():
    dist.init_process_group("gloo")
    ranks.MAX_GATHER_ELEMENTS = 600  # several all-gathers in each step
    for name in OPTIMIZERS:
        check_optimizer(name)
    check_bfloat16_against_float32(lambda model: dist.group.WORLD)
    dist.destroy_process_group()
    gc.collect()  # ends gloo's threads before the interpreter exits


if __name__ == "__main__":
    main()
