"""Schedule-free FOAM: FOAM's direction under SF-NorMuon's iterate. The combination is ours, and in neither paper."""

from typing import Unpack

from optimizers.adam import SF_ADAMW_FALLBACK
from optimizers.engine.iterates import ScheduleFree
from optimizers.engine.optimizer import Options, Params
from optimizers.engine.rule import UpdateRule
from optimizers.foam import AdaptiveDamping, KroneckerOptimizer, resolve_damping_defaults

FIXED = {"grafting": True, "bias_correction": True, "refresh": True, "warmup_decay": False, "decay_at": "z"}


class SFFOAM(KroneckerOptimizer):
    """With `FOAM`'s step S, computed with `momentum` as its β1, and r, x and y as in `SFNorMuon`:

        z = z − lr·weight_decay·z − r·S

    `betas` are the interpolation of y between z and x, and the factors' decay rate. Other tensors get SF-AdamW.
    """

    matrix_rule = UpdateRule(AdaptiveDamping(), ScheduleFree(), fixed=FIXED)
    fallback_rule = SF_ADAMW_FALLBACK

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.995),
        momentum: float = 0.0,
        weight_decay: float = 0.05,
        warmup_steps: int = 0,
        damping: str = "relative",
        eps: float | None = None,
        max_eps: float | None = None,
        tau: float = 0.75,
        check_every: int = 20,
        root: float = 2,
        block_size: int = 1024,
        routing: str = "hidden",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            momentum=momentum,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            **resolve_damping_defaults(damping, eps, max_eps),
            tau=tau,
            check_every=check_every,
            root=root,
            block_size=block_size,
            routing=routing,
            **options,
        )
