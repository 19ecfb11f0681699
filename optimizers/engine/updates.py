"""The result of a direction. It is evaluated lazily, so that scaling, casting and descending can share a pass."""

from typing import NamedTuple, Protocol

from torch import Tensor

from optimizers.numerics.elementwise import Scalar, add_scaled_, lerp_, scale_and_cast
from optimizers.numerics.torch_private import foreach_add_, foreach_mul


class Update(Protocol):
    """The updates of one stack, before the learning rate and weight decay. Call one of the two methods, once."""

    def materialize(self) -> Tensor:
        """Return a tensor of shape (count, rows, columns) in the state dtype, which the caller may overwrite."""

    def apply_to(self, blocks: list[Tensor], lr: Scalar, weight_decay: Scalar) -> None:
        """Set W = W − lr·(update + weight_decay·W) in place, for each W in `blocks`."""


class ScaledUpdate(NamedTuple):
    """The update `values · scale`. One pass applies the scale and the cast to the state dtype."""

    values: Tensor  # (count, rows, columns). Without `scale`, it must have the state dtype and may be overwritten.
    scale: Tensor | None = None  # (count or 1, rows or 1, 1), in the state dtype

    def materialize(self, multiplier: float = 1.0) -> Tensor:
        if self.scale is None:
            return self.values if multiplier == 1 else self.values.mul_(multiplier)
        return scale_and_cast(self.values, self.scale * multiplier, self.scale.dtype)

    def apply_to(self, blocks: list[Tensor], lr: Scalar, weight_decay: Scalar) -> None:
        if isinstance(lr, Tensor) or isinstance(weight_decay, Tensor):  # compiled code makes this one pass
            steps = foreach_mul(blocks, weight_decay)
            foreach_add_(steps, list(self.materialize().unbind()))
            add_scaled_(blocks, steps, -lr)
        elif 1 - lr * weight_decay == 1:
            foreach_add_(blocks, self.materialize().unbind(), alpha=-lr)
        else:  # one pass over W, as an interpolation towards −update / weight_decay
            lerp_(blocks, self.materialize(-1 / weight_decay).unbind(), lr * weight_decay)
