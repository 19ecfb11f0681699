"""Count the work in an optimizer step, and time our optimizers against peers, interleaved and on the same gradients.

    python -m scripts.benchmark_step --shapes 128 384
    python -m scripts.benchmark_step --families muon --peer muon:heavyball:Muon

With random gradients it needs only torch.
"""

import argparse
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from optimizers import AMUSE, FOAM, KLSOAP, SFFOAM, SOAP, AdEMAMix, Muon, NorMuon, SFNorMuon, Shampoo
from scripts.measure import (
    OperationProfiler,
    TrafficCounter,
    count_compiled_graphs,
    describe_device,
    format_table,
    measure_peak_flops,
    measure_seconds,
)
from scripts.plain_shampoo import PlainShampoo

OptimizerFactory = Callable[[list[Tensor]], Any]
Peers = dict[str, dict[str, Any]]  # by family and name

OPTIMIZERS_BY_FAMILY: dict[str, dict[str, OptimizerFactory]] = {
    "muon": {"SFNorMuon": SFNorMuon, "NorMuon": NorMuon, "Muon": Muon},
    "shampoo": {"FOAM": FOAM, "Shampoo": Shampoo},
    "soap": {"SOAP": partial(SOAP, check_every=20)},
    "sf_foam": {"SFFOAM": SFFOAM},
    "amuse": {"AMUSE": AMUSE},
    "kl_soap": {"KLSOAP": KLSOAP},
    "ademamix": {"AdEMAMix": AdEMAMix},
}
PEERS_BY_FAMILY: dict[str, dict[str, OptimizerFactory]] = {
    "muon": {"torch.optim.Muon": partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")},
    "shampoo": {"per-block float32 loop": PlainShampoo},
}
WINDOW_STEPS = 20  # timed together, so that each window has one check
AVERAGES: dict[str, Callable[[list[float]], float]] = {"median": median, "mean": fmean}


def get_transformer_shapes(width: int, layer_count: int) -> list[tuple[int, int]]:
    return [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)] * layer_count


def get_layer_count(width: int) -> int:
    return 4 if width < 256 else 2 if width < 512 else 1


def get_resnet18_shapes() -> list[tuple[int, int]]:
    shapes = [(64, 27), *[(64, 576)] * 4]
    for width in (128, 256, 512):
        shapes += [(width, 9 * width // 2), (width, width // 2), *[(width, 9 * width)] * 3]
    return shapes


EMBEDDING_SHAPE = (50_304, 768)  # the 125M GPT's
NAMED_SHAPES = {
    "resnet18": get_resnet18_shapes(),
    "gpt_125m": get_transformer_shapes(768, 12),
    "vit_s16": [(384, 768), *get_transformer_shapes(384, 12)],
    "huge": [(2048, 3072)],
    "tiny": [(16, 24), (24, 16), (8, 8)] * 100,
    "embedding": [(50_000, 64)],
}


def generate_random_gradients(name: str, device: torch.device) -> Iterator[list[Tensor]]:
    shapes = NAMED_SHAPES.get(name) or get_transformer_shapes(int(name), get_layer_count(int(name)))
    while True:
        yield [torch.randn(shape, device=device) * 1e-3 for shape in shapes]


def generate_training_gradients(name: str, device: torch.device, image_directory: str | None) -> Iterator[list[Tensor]]:
    """Yield the hidden matrices' gradients while AdamW trains a GPT of width `name`, or ResNet-18 on Fashion-MNIST."""
    from runner.launch.compose import compose_config
    from runner.train.trainer import Trainer
    from scripts.workload import build_single_rank_experiment, iter_batches

    if name == "resnet18":
        workload = ["model=resnet18", "dataset=fashion_mnist", f"dataset.path={image_directory or 'null'}"]
    else:
        workload = [f"model.width={name}", f"model.layers={get_layer_count(int(name))}"]
    config = compose_config(
        [*workload, "optimizer=adamw", "optimizer.lr=1e-3", "train.batch_size=8", f"device={device}"]
    )
    trainer = Trainer(build_single_rank_experiment(config))
    hidden = [p for p in trainer.params if p.ndim > 1][:-1]
    batches = iter_batches(trainer.experiment)
    while True:
        trainer.take_step(batches)
        yield [p.grad.flatten(1) for p in hidden if p.grad is not None]


def generate_gradients(
    source: str, name: str, device: torch.device, image_directory: str | None = None
) -> Iterator[list[Tensor]]:
    if source == "training":
        return generate_training_gradients(name, device, image_directory)
    return generate_random_gradients(name, device)


def load_peers(specifications: list[str]) -> Peers:
    """Return the built-in peers, and those that each FAMILY:MODULE:CALLABLE names."""
    peers: Peers = defaultdict(dict, {family: dict(factories) for family, factories in PEERS_BY_FAMILY.items()})
    families = [*OPTIMIZERS_BY_FAMILY, "gpt"]
    for specification in specifications:
        family, _, path = specification.partition(":")
        if family not in families or ":" not in path:
            sys.exit(f"error: --peer {specification} must be FAMILY:MODULE:CALLABLE, with FAMILY in {families}")
        try:
            peers[family][path.replace(":", ".")] = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            sys.exit(f"error: cannot import --peer {specification}: {error}")
    return peers


def add_traced_variants(factories: dict[str, OptimizerFactory], device: torch.device) -> dict[str, OptimizerFactory]:
    variants = {"": {}, ", compiled": {"compile": True}}
    if device.type == "cuda":
        variants[", compiled and replayed"] = {"compile": True, "cuda_graph": True}
    return {
        name + suffix: partial(factory, **options)
        for name, factory in factories.items()
        for suffix, options in variants.items()
    }


def time_windows(
    factories: dict[str, OptimizerFactory], gradients: Iterator[list[Tensor]], window_count: int
) -> tuple[dict[str, list[float]], Callable[[str, list[Tensor]], Callable[[], Any]]]:
    """Return each optimizer's mean seconds a step in each window, and a function that prepares one more step.

    The first two windows are excluded: they allocate and compile, before and after the first inverse roots. A later
    step compiles if a check has changed the blocks' variants, and is then repeated so that compile time is excluded.
    """
    step_gradients = next(gradients)
    device = step_gradients[0].device
    params: dict[str, list[Tensor]] = {
        name: [torch.nn.Parameter(0.02 * torch.randn_like(g)) for g in step_gradients] for name in factories
    }
    optimizers = {name: factory(params[name]) for name, factory in factories.items()}

    def prepare_step(name: str, step_gradients: list[Tensor]) -> Callable[[], Any]:
        for p, gradient in zip(params[name], step_gradients, strict=True):  # CUDA graphs need constant addresses
            p.grad = gradient.clone() if p.grad is None else p.grad.copy_(gradient)
        return optimizers[name].step

    times: dict[str, list[float]] = {name: [0.0] * (window_count + 2) for name in optimizers}
    for step in range((window_count + 2) * WINDOW_STEPS):
        step_gradients = next(gradients)
        for name in optimizers:
            graph_count = count_compiled_graphs()
            seconds = measure_seconds(prepare_step(name, step_gradients), device)
            if step >= 2 * WINDOW_STEPS and count_compiled_graphs() > graph_count:
                seconds = measure_seconds(prepare_step(name, step_gradients), device)
            times[name][step // WINDOW_STEPS] += seconds / WINDOW_STEPS
    return {name: windows[2:] for name, windows in times.items()}, prepare_step


def time_optimizers(
    family: str, peers: dict[str, OptimizerFactory], gradients: Iterator[list[Tensor]], options: argparse.Namespace
) -> list[dict[str, str]]:
    """Return a row for each optimizer."""
    device, ours = options.device, OPTIMIZERS_BY_FAMILY[family]
    factories = (add_traced_variants(ours, device) if options.compile else ours) | peers
    times, prepare_step = time_windows(factories, gradients, options.windows)
    profilers = {name: OperationProfiler() for name in OPTIMIZERS_BY_FAMILY[family]}
    for _ in range(WINDOW_STEPS):  # one more window, for the profile
        step_gradients = next(gradients)
        for name, profiler in profilers.items():
            take_step = prepare_step(name, step_gradients)
            with profiler:
                take_step()

    peak_flops, rows = measure_peak_flops(device), []
    for name in factories:
        row = {"optimizer": name}
        for label, average in AVERAGES.items():
            fastest = min((average(times[peer]) for peer in peers), default=float("nan"))
            row[f"{label} ms"] = f"{1e3 * average(times[name]):.2f}"
            row[f"{label} speed-up"] = f"{fastest / average(times[name]):.2f}"
        window_seconds = WINDOW_STEPS * median(times[name])
        rows.append(row | format_profile(profilers.get(name), peak_flops, window_seconds, device))
    return rows


def count_work(shapes: list[tuple[int, int]]) -> list[dict[str, Any]]:
    """Count the operations and bytes of a step between checks, on the meta device, in bfloat16 as on a GPU."""
    cases: list[tuple[str, Any, bool]] = [
        ("SFNorMuon", partial(SFNorMuon, matmul_dtype=torch.bfloat16), True),
        ("SFNorMuon, hidden matrices", partial(SFNorMuon, matmul_dtype=torch.bfloat16), False),
        ("torch.optim.Muon, hidden matrices", torch.optim.Muon, False),
        ("FOAM", partial(FOAM, matmul_dtype=torch.bfloat16), True),
    ]
    rows = []
    for name, factory, includes_embedding in cases:
        params = [torch.empty(shape, device="meta", requires_grad=True) for shape in [*shapes, EMBEDDING_SHAPE]]
        for p in params:
            p.grad = torch.empty_like(p)
        groups: list[dict[str, Any]] = [{"params": params[:-1]}]
        if includes_embedding:
            groups.append({"params": params[-1:], "matrix": False})
        optimizer = factory(groups)
        optimizer.step()
        for state in optimizer.state.values():
            for block in state.get("tiles", {}).values():
                block.get("left", {})["checks"] = 1  # skips FOAM's first check, since meta tensors have no values
        with TrafficCounter() as traffic:
            optimizer.step()
        rows.append(
            {"optimizer": name, "operations": traffic.operation_count, "GB moved": f"{traffic.moved_bytes / 1e9:.1f}"}
        )
    return rows


def format_profile(
    profiler: OperationProfiler | None,
    peak_flops: dict[torch.dtype, float],
    window_seconds: float,
    device: torch.device,
) -> dict[str, str]:
    """Format the fraction of `peak_flops` that the step reaches and, on a CPU, each kind of operation's time."""
    fractions = {"step, of peak": profiler.compute_ideal_seconds(peak_flops) / window_seconds} if profiler else {}
    if profiler and device.type == "cpu":
        fractions |= profiler.compute_time_fractions(peak_flops)
    columns = ("step, of peak", "products, of peak", "in products", "in eigh and QR")
    return {column: f"{fractions[column]:.0%}" if column in fractions else "" for column in columns}


def main(argv: list[str] | None = None) -> str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["128"], help=f"widths, or any of: {', '.join(NAMED_SHAPES)}")
    parser.add_argument("--families", nargs="+", default=["muon", "shampoo"], choices=OPTIMIZERS_BY_FAMILY)
    parser.add_argument(
        "--peer", action="append", default=[], metavar="FAMILY:MODULE:CALLABLE", help="takes a list of matrices"
    )
    parser.add_argument("--gradients", default="random", choices=["random", "training"])
    parser.add_argument("--images", metavar="DIR", help="Fashion-MNIST, for ResNet-18's training gradients")
    parser.add_argument("--compile", action="store_true", help="also time compiled steps, and on a GPU replayed ones")
    parser.add_argument("--windows", type=int, default=5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    options = parser.parse_args(argv)
    peers = load_peers(options.peer)

    peaks = ", ".join(f"{flops / 1e9:,.0f} in {dtype}" for dtype, flops in measure_peak_flops(options.device).items())
    sections = [f"{describe_device(options.device)}. Peak GFLOP/s: {peaks}. Speed-ups are over the fastest peer."]
    sections.append(f"\nThe work in a step of the 125M GPT\n\n{format_table(count_work(NAMED_SHAPES['gpt_125m']))}")
    print(*sections, sep="\n")
    for shapes in options.shapes:
        for family in options.families:
            torch.manual_seed(0)
            gradients = generate_gradients(options.gradients, shapes, options.device, options.images)
            rows = time_optimizers(family, peers[family], gradients, options)
            sections.append(f"\nShapes {shapes}, {options.gradients} gradients\n\n{format_table(rows)}")
            print(sections[-1], flush=True)
    return "\n".join(sections)


if __name__ == "__main__":
    main()
