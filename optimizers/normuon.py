"""NorMuon: SF-NorMuon's update, applied to the weights under a schedule."""

from typing import Unpack

from optimizers.adam import ADAMW_FALLBACK
from optimizers.engine.iterates import Descent
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import UpdateRule
from optimizers.sf_normuon import RowNormalizedPolar


class NorMuon(MatrixOptimizer):
    """`SFNorMuon`'s U and step size for use under a schedule, and AdamW for the other tensors.

    W = W − lr·(0.2·√(mn)·U / ‖U‖_F + weight_decay·W)
    """

    matrix_rule = UpdateRule(RowNormalizedPolar(), Descent())
    fallback_rule = ADAMW_FALLBACK

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        momentum: float = 0.95,
        beta2: float = 0.95,
        weight_decay: float = 0.05,
        eps: float = 1e-8,
        nesterov: bool = False,
        row_norm: bool = True,
        polar: str = "fast",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=eps,
            nesterov=nesterov,
            row_norm=row_norm,
            polar=polar,
            **options,
        )
