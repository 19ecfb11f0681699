"""Detects recurring in-place edits of y, such as a clamp or a mask after each step.

Such an edit does not reach z, which diverges from y, so x is no longer an average of the trained weights. A write
through `.data` leaves the version counter unchanged, so each tensor's norm after a step is compared with its norm
before the next. The counts of edits stay on the device until a check.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from optimizers.engine.executor import Executor
from optimizers.engine.master_weights import get_state_dtype
from optimizers.engine.plan import PartitionPlan
from optimizers.engine.shards import to_local
from optimizers.numerics.torch_private import foreach_norm

EDIT_LIMIT = 3  # this many edits of one tensor are an error
CHECK_INTERVAL = 40  # in steps, so that a check coincides with one of fast_polar's, which synchronize anyway
RELATIVE_TOLERANCE = 1e-6  # a perturbation that is added and subtracted again, as in SAM, leaves rounding errors


class Bucket(NamedTuple):
    """Parameters of one device and dtype. Each tensor has one element for each parameter."""

    params: list[Tensor]
    norms: Tensor
    edit_counts: Tensor
    step_counts: Tensor  # receives the optimizer's own changes, so that one compiled graph measures every norm


class EditDetector:
    def __init__(self, executor: Executor, step_count: int = 0) -> None:
        self.executor, self.step_count = executor, step_count
        self.signature: list[tuple[int, torch.device, torch.dtype]] = []
        self.buckets: list[Bucket] = []
        self.has_baseline = False
        self.edit_counts: Counter[Tensor] = Counter()

    def record_baseline(self, params: Iterable[Tensor]) -> None:
        """Call after the optimizer has written y to `params`."""
        params = list(params)
        if (signature := [(id(p), p.device, p.dtype) for p in params]) != self.signature:
            self._read_counts()
            self.signature, self.buckets = signature, _create_buckets(params)
        for bucket in self.buckets:
            self._compare_bucket(bucket, bucket.norms, bucket.step_counts if self.executor.compiles else None)
        self.has_baseline = True

    def begin_step(self, plan: PartitionPlan) -> None:
        """Reads from the device only at steps 41, 81 and so on."""
        if self.step_count % CHECK_INTERVAL == 0:
            self.check_edits(plan)
        else:
            self._count_edits()
        self.step_count += 1

    def check_edits(self, plan: PartitionPlan) -> None:
        """Raise RuntimeError if a tensor has reached `EDIT_LIMIT`. Under FSDP every rank must call it."""
        self._count_edits()
        self._read_counts()
        names = [info.name for info in plan.param_infos if self.edit_counts[info.param] >= EDIT_LIMIT]
        if plan.is_sharded:  # an edit may change one rank's shard only
            names = [name for rank_names in plan.ranks.all_gather(names) for name in rank_names]
        if names:
            raise RuntimeError(
                f"{names[0]} was repeatedly modified in place between steps, so its schedule-free average is wrong."
                " Apply the clamp or mask in the forward pass (see torch.nn.utils.parametrize and prune),"
                " or train that tensor with an optimizer that is not schedule-free"
            )

    def has_changed_since_baseline(self) -> bool:
        for bucket in self._get_comparable_buckets():
            self._compare_bucket(bucket, bucket.norms.clone(), bucket.step_counts.zero_())
            if bucket.step_counts.any():
                return True
        return False

    def _count_edits(self) -> None:
        for bucket in self._get_comparable_buckets():
            self._compare_bucket(bucket, bucket.norms, bucket.edit_counts)
        self.has_baseline = False

    def _get_comparable_buckets(self) -> list[Bucket]:
        """There are none if a tensor has moved to another device or dtype, which changes its norm."""
        signature = {(id(p), p.device, p.dtype) for bucket in self.buckets for p in bucket.params}
        return self.buckets if self.has_baseline and signature.issuperset(self.signature) else []

    @torch.no_grad()
    def _compare_bucket(self, bucket: Bucket, norms: Tensor, counts: Tensor | None) -> None:
        self.executor.run_function(norms.device, _compare_norms, list(map(to_local, bucket.params)), norms, counts)

    def _read_counts(self) -> None:
        for bucket in self.buckets:
            if not bucket.edit_counts.is_meta:
                self.edit_counts.update(dict(zip(bucket.params, bucket.edit_counts.tolist(), strict=True)))
                bucket.edit_counts.zero_()


@torch.inference_mode(False)  # the tensors must stay writable
def _create_buckets(params: list[Tensor]) -> list[Bucket]:
    groups = defaultdict(list)
    for p in params:
        groups[p.device, p.dtype].append(p)
    return [
        Bucket(group, *(torch.zeros(len(group), dtype=get_state_dtype(group[0]), device=device) for _ in range(3)))
        for (device, _), group in groups.items()
    ]


def _compare_norms(weights: list[Tensor], norms: Tensor, counts: Tensor | None) -> None:
    """Add 1 to the count of each tensor whose norm differs from `norms`, and store the current norms there."""
    current_norms = torch.stack(foreach_norm(weights, dtype=norms.dtype))
    if counts is not None:
        counts.add_((current_norms - norms).abs_() > RELATIVE_TOLERANCE * norms)
    norms.copy_(current_norms)
