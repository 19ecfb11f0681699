"""Compares candidates for a method's `width_exponent` on the built-in corpus. docs/scaling.md has the results.

python -m scripts.width_exponent loss sf_normuon --widths 128 --lr 0.08 --exponents none 0.5 1
python -m scripts.width_exponent coordinates sf_normuon --widths 32 256 --lr 0.01 --exponents none 0.5 1
"""

import argparse
import copy
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor

import optimizers
from optimizers.scaling import scale_logits
from runner.data.text.stdlib import load_stdlib
from runner.models.gpt import GPT
from runner.system.process import configure_allocator

BASE_WIDTH, CONTEXT, BATCH_SIZE, WEIGHT_DECAY = 32, 32, 16, 0.1
STEP_COUNT, WARMUP_STEPS, COORDINATE_STEP_COUNT = 200, 20, 5
METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {"betas": (0.8, 0.95), "fused": True}),
    "muon": (optimizers.Muon, {"momentum": 0.8}),
    "normuon": (optimizers.NorMuon, {"momentum": 0.6}),
    "sf_normuon": (optimizers.SFNorMuon, {"momentum": 0.6, "warmup_steps": WARMUP_STEPS}),
    "foam": (optimizers.FOAM, {"betas": (0.8, 0.995), "damping": "relative"}),
    "soap": (optimizers.SOAP, {}),
}


def build_trial(method: str, width: int, lr: float, exponent: float | None) -> tuple[GPT, Any]:
    """Return a two-layer GPT and its optimizer. With `exponent` None, nothing is scaled."""
    model, width_ratio = GPT(vocab_size=256, width=width, layers=2, heads=2), width / BASE_WIDTH
    groups = [group | {"lr": lr, "weight_decay": WEIGHT_DECAY} for group in optimizers.route(model)]
    if exponent is not None:
        scale_logits(model, width_ratio)
        groups[0] |= {"lr": lr / width_ratio**exponent, "weight_decay": WEIGHT_DECAY * width_ratio**exponent}
    optimizer_class, arguments = METHODS[method]
    return model, optimizer_class(groups, **arguments)


def train_model(model: GPT, optimizer: Any, data: Any, seed: int, step_count: int) -> None:
    """Take the first `step_count` of `STEP_COUNT` steps. A method that needs a schedule gets linear decay."""

    def compute_lr_factor(step: int) -> float:
        linear_decay = min((step + 1) / WARMUP_STEPS, (STEP_COUNT - step) / (STEP_COUNT - WARMUP_STEPS))
        return 1.0 if getattr(optimizer, "schedule_free", False) else linear_decay

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_lr_factor)
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        model.mean_loss(*data.train_batch(seed, step, BATCH_SIZE, range(BATCH_SIZE))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()


def measure_loss(model: GPT, optimizer: Any, data: Any, seed: int) -> dict[str, Tensor]:
    train_model(model, optimizer, data, seed, STEP_COUNT)
    with torch.no_grad(), optimizer.averaged() if getattr(optimizer, "schedule_free", False) else nullcontext():
        return {"loss": model.mean_loss(*data.held_out_batch("val", range(data.held_out_size("val"))))}


def measure_coordinates(model: GPT, optimizer: Any, data: Any, seed: int) -> dict[str, Tensor]:
    """Return the RMS of the change that the first steps make to the residual stream and to the logits."""
    initial_model = copy.deepcopy(model)
    for group in optimizer.param_groups:
        if "check_every" in group:
            group["check_every"] = 1  # FOAM takes Adam's steps until its first check
    train_model(model, optimizer, data, seed, COORDINATE_STEP_COUNT)
    tokens, _ = data.held_out_batch("val", range(BATCH_SIZE))
    outputs: list[Tensor] = []
    with torch.no_grad():
        for module in (initial_model, model):
            module.blocks[-1].register_forward_hook(lambda block, inputs, output: outputs.append(output))
        logit_change = -initial_model(tokens) + model(tokens)
    changes = {"residual": outputs[1] - outputs[0], "logits": logit_change}
    return {name: change.square().mean().sqrt() for name, change in changes.items()}


def main() -> None:
    measurements = {"loss": measure_loss, "coordinates": measure_coordinates}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--widths", nargs="+", type=int, required=True)
    parser.add_argument("--lr", nargs="+", type=float, required=True, help=f"at width {BASE_WIDTH}")
    parser.add_argument("--exponents", nargs="+", default=["none"], help="numbers, or none for no scaling")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    configure_allocator()
    data = load_stdlib(context=CONTEXT, val_tokens=16384)
    for method, lr, exponent, width, seed in product(args.methods, args.lr, args.exponents, args.widths, args.seeds):
        torch.manual_seed(seed)
        model, optimizer = build_trial(method, width, lr, None if exponent == "none" else float(exponent))
        results = measurements[args.measurement](model, optimizer, data, seed)
        values = " ".join(f"{name}={value:.4f}" for name, value in results.items())
        print(f"{method} lr={lr:g} exponent={exponent} width={width} seed={seed} {values}", flush=True)


if __name__ == "__main__":
    main()
