"""Measurement tools for the benchmarks. Needs only torch."""

import importlib
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from optimizers.numerics.precision import has_fast_bfloat16, use_float32_products

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
CONVOLUTIONS = {"convolution", "convolution_backward"}
COMPILED_SCOPES = ("Torch-Compiled Region", "TorchDynamo Cache Lookup")  # the second checks a graph's guards
# What `torch.tensor(numbers).pin_memory()` calls to build the source of an upload.
HOST_TENSOR_OPERATIONS = {"empty", "to", "lift_fresh", "detach_", "pin_memory"}
OPERATION_KINDS = {
    **dict.fromkeys(PRODUCTS | CONVOLUTIONS, "products"),
    **dict.fromkeys(["_linalg_eigh", "linalg_qr"], "eigh and QR"),
    **{f"_scaled_dot_product_flash_attention_for_cpu{suffix}": "fused attention" for suffix in ("", "_backward")},
}


def measure_seconds(action: Callable[[], Any], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    action()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def count_compiled_graphs() -> int:
    return importlib.import_module("torch._dynamo.utils").counters["stats"]["unique_graphs"]


def measure_peak_flops(device: torch.device) -> dict[torch.dtype, float]:
    """Return the highest FLOP/s of a square matrix product in each dtype, with float32 at its fastest setting."""
    size = 4096 if device.type == "cuda" else 768
    dtypes, peak_flops = [torch.float64, torch.float32], {}
    if has_fast_bfloat16(device):
        dtypes.append(torch.bfloat16)
    for dtype in dtypes:
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        with use_float32_products(rounded_operands=True):
            seconds = min(measure_seconds(partial(torch.mm, matrix, matrix), device) for _ in range(10))
        peak_flops[dtype] = 2 * size**3 / seconds
    return peak_flops


def list_uncompiled_operations(action: Callable[[], Any]) -> list[str]:
    """Return the operations that `action` calls outside compiled code, apart from building a tensor on the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profiler:
        action()

    def is_nested(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is not None and (parent.name.startswith(("aten::", *COMPILED_SCOPES)) or is_nested(parent))

    events = [event for event in profiler.events() if event.name.startswith("aten::") and not is_nested(event)]
    return [event.name for event in events if event.name.removeprefix("aten::") not in HOST_TENSOR_OPERATIONS]


def count_host_reads(action: Callable[[], Any]) -> tuple[int, int]:
    """Return the number of `eigh` calls in `action`, and of other calls that make the host wait for the device."""
    counts: Counter[str] = Counter()

    class CallCounter(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts[function.__name__] += 1
            return function(*args, **(kwargs or {}))

    with CallCounter():
        action()
    return counts["linalg_eigh"], sum(counts[name] for name in ("item", "tolist", "__bool__", "__float__", "__int__"))


class OperationProfiler(TorchDispatchMode):
    """Counts the FLOPs of a scope's matrix products, times its CPU operations, and tracks its peak allocated bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[torch.dtype] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)  # by kind of operation
        self.allocated_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, name = time.perf_counter(), function.overloadpacket.__name__
        result = function(*args, **(kwargs or {}))
        self.seconds[OPERATION_KINDS.get(name, "rest")] += time.perf_counter() - start
        if name in CONVOLUTIONS:
            self.flops[args[0].dtype] += flop_registry[function.overloadpacket](*args, out_val=result)
        if name in PRODUCTS:
            self.flops[result.dtype] += 2 * result.numel() * args[-1].shape[-2]
        input_storage_ids = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in input_storage_ids:
                self._track_allocation(storage.nbytes())
                weakref.finalize(storage, self._track_allocation, -storage.nbytes())
        return result

    def _track_allocation(self, byte_delta: int) -> None:
        self.allocated_bytes += byte_delta
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def compute_ideal_seconds(self, peak_flops: dict[torch.dtype, float]) -> float:
        """Return the time that the counted products would take at `peak_flops`."""
        return sum(flops / peak_flops[dtype] for dtype, flops in self.flops.items() if dtype in peak_flops)

    def compute_time_fractions(self, peak_flops: dict[torch.dtype, float]) -> dict[str, float]:
        """Return each kind of operation's fraction of the CPU time, and the products' fraction of `peak_flops`."""
        fractions = {f"in {kind}": seconds / sum(self.seconds.values()) for kind, seconds in self.seconds.items()}
        if product_seconds := self.seconds.get("products"):
            fractions["products, of peak"] = self.compute_ideal_seconds(peak_flops) / product_seconds
        return fractions


class TrafficCounter(TorchDispatchMode):
    """Counts a scope's operations and the bytes that they move, which bound a GPU's time from below.

    A view is free, a call on a list of tensors is one operation, and each operand is read or written once.
    """

    operation_count = moved_bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            written = [
                value for value, argument in zip(args, function._schema.arguments, strict=False) if argument.is_write
            ]
            if name == "_fused_adamw_":  # declares the gradients as written too, which only loss scaling does
                del written[1]
            read = args[1:] if name.endswith(("copy_", "zero_", "fill_", "_like")) else args
            self.operation_count += 1
            self.moved_bytes += sum(t.nbytes for t in tree_leaves((read, written or result)) if torch.is_tensor(t))
        return result


def describe_device(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def format_table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
