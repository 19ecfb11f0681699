"""Run by torchrun, from test_ranks.py: `fsdp_loop.py save|resume DIRECTORY`. Compares with one process."""

import gc
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn  # before the group is made, so that the group can be freed
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from optimizers import FOAM, SOAP, Muon, NorMuon, SFAdamW, SFNorMuon, Shampoo
from runner.data.pytree import list_tensors
from tests.optimizers.engine.distributed_bfloat16 import check_bfloat16_against_float32
from tests.optimizers.helpers import GUIDE_OPTIMIZERS

DAMPING_OPTIONS = {"check_every": 2, "block_size": 8, "eps": 1e-4}
OPTIMIZERS = {
    "SFNorMuon": partial(SFNorMuon, warmup_steps=2),
    "SFAdamW": SFAdamW,
    "Muon": Muon,
    "NorMuon": NorMuon,
    "FOAM": partial(FOAM, max_eps=1e-3, **DAMPING_OPTIONS),
    "Shampoo": partial(Shampoo, routing="all", **DAMPING_OPTIONS),
    "SOAP": partial(SOAP, check_every=2, eps=1e-3),
    **GUIDE_OPTIMIZERS,
}


class Model(nn.Module):
    """No size divides by both two and three, and two rows leave a third rank with none."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.experts = nn.Embedding(11, 7), nn.Parameter(torch.randn(2, 7, 7) / 3)
        self.up, self.blocks = nn.ConvTranspose1d(7, 5, 2), nn.Sequential(nn.Linear(10, 13), nn.Linear(13, 7))
        self.frozen, self.head = nn.Linear(7, 7).requires_grad_(False), nn.Linear(7, 2)
        self.double()

    def forward(self, tokens):
        x = (self.embedding(tokens) @ self.experts).sum(dim=0).tanh()
        return self.head(self.frozen(self.blocks(self.up(x[..., None]).flatten(1)).tanh()))


def build_model_and_optimizer(name, parallelism):
    model = Model()
    for module in [*model.blocks, model] if parallelism == "fsdp" else []:
        fully_shard(module, mesh=meshes[0])
    return model, OPTIMIZERS[name](model, process_group=dist.group.WORLD if parallelism == "ddp" else None)


def run_steps(model, optimizer, steps):
    optimizer.train()
    is_sharded = hasattr(model, "reshard")
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        tokens, targets = torch.randint(11, (48,), generator=generator), torch.randn(48, 2, generator=generator)
        rows = slice(dist.get_rank(), None, dist.get_world_size()) if is_sharded else slice(None)
        (model(tokens[rows]) - targets[rows]).square().mean().backward()
        for p in model.parameters():  # the last digits depend on the ranks, and would rotate SOAP's null spaces
            p.grad = None if p.grad is None else (p.grad * 2**20).round() / 2**20
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad(), optimizer.averaged():  # leaves FSDP's root module gathered, at x
            averaged_output = model(torch.arange(11))
    return averaged_output, pytest.approx(optimizer.metrics(), rel=1e-6)


def assert_results_close(result, expected):
    torch.testing.assert_close(result[0], expected[0], rtol=0, atol=1e-9)
    assert result[1].expected == expected[1]


def main(action, directory):
    for name in OPTIMIZERS:
        expected = run_steps(*build_model_and_optimizer(name, "single"), range(8))
        cases = [("fsdp", False)]
        if name in ("SFNorMuon", "FOAM"):
            cases += [("fsdp", True), ("ddp", False)]
        for parallelism, flatten in cases:
            model, optimizer = build_model_and_optimizer(name, parallelism)
            options, path = (
                StateDictOptions(flatten_optimizer_state_dict=flatten),
                f"{directory}/{name}{parallelism}{flatten}",
            )
            if action == "save":
                run_steps(model, optimizer, range(3))
                optimizer.eval()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))
            if action == "save":
                dcp.save(state, checkpoint_id=path)
            else:
                dcp.load(state, checkpoint_id=path)
                loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
                set_state_dict(model, optimizer, **loaded, options=options)
            assert_results_close(run_steps(model, optimizer, range(3, 8)), expected)
        if action == "resume":
            check_full_states(name, expected)
        print(name, "agrees", flush=True)

    if action == "save":
        check_bfloat16_against_float32(shard_model)
        check_edit_of_one_shard()

    for placement in (Replicate(), Shard(1)):
        with pytest.raises(ValueError, match=r"w is a DTensor with the placements"):
            Muon([("w", nn.Parameter(distribute_tensor(torch.ones(6, 6), meshes[0], [placement])))])


def shard_model(model):
    fully_shard(model, mesh=meshes[0])


def check_edit_of_one_shard():
    model, optimizer = build_model_and_optimizer("SFNorMuon", "fsdp")
    for _ in range(4):
        model(torch.arange(11)).sum().backward()
        optimizer.step()
        if dist.get_rank() == 1:
            model.embedding.weight.data.to_local().zero_()
    with pytest.raises(RuntimeError, match=r"embedding\.weight was repeatedly modified"):
        optimizer.eval()


def check_full_states(name, expected):
    """From shards to one process, and from rank 0 back to shards."""
    model, optimizer = build_model_and_optimizer(name, "fsdp")
    run_steps(model, optimizer, range(3))
    single_model, single_optimizer = build_model_and_optimizer(name, "single")
    byte_count = torch.tensor(sum(tensor.nbytes for tensor in list_tensors(dict(optimizer.state))))
    assert byte_count == optimizer.state_bytes()
    dist.all_reduce(byte_count)
    assert byte_count == single_optimizer.state_bytes()  # no state is duplicated

    full = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(model, optimizer, options=full)
    set_state_dict(single_model, single_optimizer, model_state_dict=weights, optim_state_dict=state, options=full)
    run_steps(single_model, single_optimizer, range(3, 5))
    weights, state = get_state_dict(
        single_model, single_optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    model, optimizer = build_model_and_optimizer(name, "fsdp")
    from_rank0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(model, optimizer, state, options=from_rank0)
    set_model_state_dict(model, weights, options=from_rank0)
    assert_results_close(run_steps(model, optimizer, range(5, 8)), expected)


if __name__ == "__main__":
    gc.freeze()  # torch collects garbage at each get_state_dict, which would take most of the time
    dist.init_process_group("gloo")
    meshes = [init_device_mesh("cpu", (dist.get_world_size(),))]
    main(*sys.argv[1:])
    meshes.clear()
    gc.unfreeze()
    dist.destroy_process_group()
    gc.collect()  # ends gloo's threads before the interpreter exits
