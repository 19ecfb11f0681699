"""FOAM: Shampoo's direction, with damping that adapts and a refresh only when damping no longer suffices.

A matrix is partitioned into blocks of at most `block_size` a side. For a block with gradient G, at every step:

    L = β2·L + (1 − β2)·GGᵀ      R = β2·R + (1 − β2)·GᵀG
    M = β1·M + (1 − β1)·G        V = β2·V + (1 − β2)·G²

Every `check_every` steps, each factor A of L and R is checked against its last eigenvectors Q and eigenvalues d.
The first check is a refresh. At later ones, with damping ε and p = `root`:

    w = d + ε
    h = (1/p)·max(w^(−1/p)) / ‖w^(−1/p)‖₂ · ‖(QᵀAQ − diag d)ᵢⱼ / √(wᵢwⱼ)‖_F
    ε = max(eps, ε·h / tau)
    if ε > max_eps, refresh:  (d, Q) = eigh(A);  d = d − min(0, min d);  ε = eps
    inverse root = Q·diag((d + ε)^(−1/p))·Qᵀ

Then the step, which is D until the first check:

    S = left root · M · right root
    D = M / (√V + 1e-9);  S = S·‖D‖_F / (‖S‖_F + 1e-16)
    W = W − lr·(S + weight_decay·W)

`engine.factors` holds the factors, which SOAP shares. tests/reference.py has a plain version.
"""

import math
from abc import abstractmethod
from statistics import fmean
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from optimizers.adam import ADAMW_FALLBACK, AdamScalars, AdamUpdate
from optimizers.engine.factors import (
    SIDES,
    FactorHyperparameters,
    Factors,
    FactorStats,
    KroneckerDirection,
    KroneckerState,
    apply_kronecker_factors,
    collect_factor_stats,
    get_factors,
    init_kronecker_state,
)
from optimizers.engine.hyperparameters import Beta, PositiveFloat, PositiveInt
from optimizers.engine.iterates import Descent
from optimizers.engine.optimizer import MatrixOptimizer, Options, Params
from optimizers.engine.rule import BlockSpec, DirectionInputs, HostState, ParamGroup, UpdateRule
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.linalg import compute_frobenius_norm, get_diagonal, rotate_to_basis
from optimizers.numerics.precision import choose_product_dtype
from optimizers.numerics.variants import apply_variants

# Until its next check, a block's roots are applied in bfloat16 only if the relative error of its step was below this.
MAX_ROUNDING_ERROR = 0.03
GRAFT_EPS = 1e-9


class InverseRootHyperparameters(FactorHyperparameters):
    beta2: Beta = 0.995
    eps: PositiveFloat = 1e-9
    check_every: PositiveInt = 20
    root: PositiveFloat = 2
    grafting: bool = True
    bias_correction: bool = True


class FOAMHyperparameters(InverseRootHyperparameters):
    damping: Literal["absolute", "relative"] = "absolute"
    max_eps: PositiveFloat = 3e-7
    tau: PositiveFloat = 0.75
    refresh: bool = True

    @property
    def has_relative_damping(self) -> bool:
        return self.damping == "relative"

    def validate(self) -> None:
        super().validate()
        if self.max_eps < self.eps:
            raise ValueError(f"max_eps ({self.max_eps}) must not be below eps ({self.eps})")


class InverseRootScalars(NamedTuple):
    adam: AdamScalars
    is_check: bool


InverseRootInputs = DirectionInputs[KroneckerState, InverseRootScalars]


class InverseRootDirection(KroneckerDirection):
    """The step that FOAM and Shampoo share. A subclass decides which factors a check refreshes."""

    def init_state(self, block: BlockSpec, hyperparameters: InverseRootHyperparameters) -> KroneckerState:
        return init_kronecker_state(block, with_roots=True, with_second_moment=hyperparameters.grafting)

    def init_host_state(self, block: BlockSpec, hyperparameters: FactorHyperparameters) -> HostState:
        return super().init_host_state(block, hyperparameters) | {"rounded_products": 0}

    def compute_scalars(self, step: int, hyperparameters: InverseRootHyperparameters) -> InverseRootScalars:
        adam_step = step if hyperparameters.bias_correction else math.inf
        adam = AdamScalars.from_step(adam_step, hyperparameters.momentum, hyperparameters.beta2, GRAFT_EPS)
        is_check = step % hyperparameters.check_every == 0 or (step == 1 and not hyperparameters.grafting)
        return InverseRootScalars(adam, is_check)

    def is_check_step(self, block: BlockSpec, scalars: InverseRootScalars, hyperparameters: Any) -> bool:
        return scalars.is_check

    def get_variant(self, host_state: HostState) -> int | None:
        """None until the first check has computed the roots."""
        return host_state["rounded_products"] if host_state["left"]["checks"] else None

    def compute_width_factors(self, group: ParamGroup, width_ratio: float) -> dict[str, float]:
        """A gradient's elements fall as 1/width, and so do the mean eigenvalues of GGᵀ and GᵀG."""
        if not group.get("grafting", True):
            raise ValueError("the width rule requires grafting=true, without which the update has no fixed size")
        names = () if group.get("damping") == "relative" else ("eps", "max_eps")
        return {name: 1 / width_ratio for name in names if name in group}

    def compute_update(self, inputs: InverseRootInputs, hyperparameters: InverseRootHyperparameters) -> ScaledUpdate:
        sides, adam, momentum = get_factors(inputs, hyperparameters), inputs.scalars.adam, inputs.state["momentum"]
        for factors in sides:
            # L = β2·L + (1 − β2)·GGᵀ, and R with GᵀG
            factors.accumulate_gradient(inputs.gradient)
            if inputs.scalars.is_check:
                self._check_factors(factors, factors.statistic / adam.correction2, hyperparameters)

        if not hyperparameters.grafting:
            # M = β1·M + (1 − β1)·G;  S = left root · M · right root
            momentum.lerp_(inputs.gradient, 1 - adam.beta1)
            preconditioned = _precondition_momentum(inputs, sides, hyperparameters)
            return ScaledUpdate(preconditioned, momentum.new_ones((1, 1, 1)) * (1 / adam.correction1))
        # M and V as in Adam;  D = M / (√V + 1e-9)
        graft = AdamUpdate([inputs.gradient], inputs.state, adam).materialize()
        if None in inputs.variants:
            return ScaledUpdate(graft)
        # S = left root · M · right root;  S = S·‖D‖_F / (‖S‖_F + 1e-16)
        preconditioned = _precondition_momentum(inputs, sides, hyperparameters)
        norm = compute_frobenius_norm(preconditioned, graft.dtype) + 1e-16 * adam.correction1
        return ScaledUpdate(preconditioned, compute_frobenius_norm(graft) / norm)

    def _check_factors(self, factors: Factors, statistic: Tensor, hyperparameters: InverseRootHyperparameters) -> None:
        is_first_check = not factors.host_states[0]["checks"]  # equal for all blocks, which are at the same step
        stale = (
            [True] * len(statistic) if is_first_check else self.find_stale_factors(factors, statistic, hyperparameters)
        )
        for host_state in factors.host_states:
            host_state["checks"] += 1
        if stale_indices := [index for index, is_stale in enumerate(stale) if is_stale]:
            factors.refresh_bases(stale_indices, statistic)
        # inverse root = Q·diag((d + ε)^(−1/p))·Qᵀ
        factors.rebuild_inverse_root(hyperparameters.root)

    @abstractmethod
    def find_stale_factors(self, factors: Factors, statistic: Tensor, hyperparameters: Any) -> list[bool]:
        """Return whether each factor must be refreshed, and adapt the others to the bias-corrected `statistic`."""


class AdaptiveDamping(InverseRootDirection):
    """Compensates for a stale basis with more damping, and refreshes only when that would exceed `max_eps`."""

    name = "FOAM"
    width_exponent = 1.0
    hyperparameter_class = FOAMHyperparameters

    def find_stale_factors(
        self, factors: Factors, statistic: Tensor, hyperparameters: FOAMHyperparameters
    ) -> list[bool]:
        drifts = compute_drift(statistic, factors.basis, factors.eigenvalues)
        proxies = compute_error_proxy(drifts, factors.compute_damped_eigenvalues(), hyperparameters.root).tolist()
        stale = [False] * len(proxies)
        if hyperparameters.has_relative_damping:
            stale = factors.has_zero_scale().flatten().tolist()
        for index, (host_state, proxy) in enumerate(zip(factors.host_states, proxies, strict=True)):
            # ε = max(eps, ε·h / tau)
            candidate = max(host_state["damping"] * proxy / hyperparameters.tau, hyperparameters.eps)
            host_state["proxy"] = proxy
            host_state["damping"] = min(hyperparameters.max_eps, candidate)
            if hyperparameters.refresh and not candidate <= hyperparameters.max_eps:  # also if it is NaN
                stale[index] = True
        return stale


def compute_drift(statistic: Tensor, basis: Tensor, eigenvalues: Tensor) -> Tensor:
    """QᵀAQ − diag d"""
    rotated = rotate_to_basis(statistic, basis)
    get_diagonal(rotated).sub_(eigenvalues)
    return rotated


def compute_error_proxy(drifts: Tensor, damped_eigenvalues: Tensor, root: float) -> Tensor:
    """h = (1/p)·max(w^(−1/p)) / ‖w^(−1/p)‖₂ · ‖driftᵢⱼ / √(wᵢwⱼ)‖_F, of shape (count,)."""
    whitening = damped_eigenvalues.rsqrt()
    whitened_norm = compute_frobenius_norm((drifts * whitening.unsqueeze(2)).mul_(whitening.unsqueeze(1))).flatten()
    root_eigenvalues = damped_eigenvalues.pow(-1 / root)
    return root_eigenvalues.amax(dim=1) / root_eigenvalues.norm(dim=1) * whitened_norm / root


def _precondition_momentum(
    inputs: InverseRootInputs, sides: list[Factors], hyperparameters: InverseRootHyperparameters
) -> Tensor:
    """Return left root · M · right root. bfloat16 is accurate only for well-conditioned roots, so checks measure it."""
    momentum, roots = inputs.state["momentum"], [factors.inverse_root for factors in sides]
    full, fast = momentum.dtype, choose_product_dtype(momentum, hyperparameters.matmul_dtype)
    if hyperparameters.matmul_dtype is not None or fast == full:
        return apply_kronecker_factors(momentum, roots, fast, fast)
    # Indexed by "rounded_products". Both roots amplify an error in the first product, and only one in the second.
    dtype_pairs = [(full, full), (full, fast), (fast, fast)]
    if not inputs.scalars.is_check:
        return apply_variants(
            inputs.variants,
            lambda index, stack, *rest: apply_kronecker_factors(stack, rest, *dtype_pairs[index]),
            momentum,
            *roots,
        )
    exact = apply_kronecker_factors(momentum, roots, full, full)
    if hyperparameters.check_every > 1:
        errors = [
            compute_frobenius_norm(apply_kronecker_factors(momentum, roots, *pair) - exact) for pair in dtype_pairs[1:]
        ]
        is_accurate = torch.cat(errors, dim=1) < MAX_ROUNDING_ERROR * compute_frobenius_norm(exact)
        for host_state, (with_one, with_both) in zip(inputs.host_states, is_accurate.flatten(1).tolist(), strict=True):
            host_state["rounded_products"] = 2 if with_both else int(with_one)
    return exact


def resolve_damping_defaults(damping: str, eps: float | None, max_eps: float | None) -> dict[str, Any]:
    """Return the three hyperparameters, with None replaced by the default for that `damping`."""
    default_eps, default_max_eps = (1e-4, 3e-2) if damping == "relative" else (1e-9, 3e-7)
    return {
        "damping": damping,
        "eps": default_eps if eps is None else eps,
        "max_eps": default_max_eps if max_eps is None else max_eps,
    }


class KroneckerOptimizer(MatrixOptimizer):
    """An optimizer that reports statistics of its factors."""

    fallback_rule = ADAMW_FALLBACK

    def factor_stats(self) -> list[FactorStats]:
        """Return a record for each factor, block by block, left before right. Every rank must call it."""
        return collect_factor_stats(self.get_plan(), self.state)

    def metrics(self) -> dict[str, float]:
        """Adds means and counts over the factors that have been checked."""
        stats = [factor for factor in self.factor_stats() if factor.checks]
        metrics = super().metrics()
        if not stats:
            return metrics
        samples = {f"foam/damping_{side}": [f.damping for f in stats if f.side == side] for side in SIDES}
        samples["foam/proxy"] = [f.proxy for f in stats if f.proxy is not None]
        metrics |= {name: fmean(values) for name, values in samples.items() if values}
        metrics["foam/refreshes"] = sum(f.refreshes for f in stats)
        metrics["foam/refresh_rate"] = metrics["foam/refreshes"] / sum(f.checks for f in stats)
        metrics["foam/eigh_failures"] = sum(f.failures for f in stats)
        return metrics


class FOAM(KroneckerOptimizer):
    """Shampoo with adaptive damping and refresh. The defaults are what the paper ran on ViT.

    The equations are at the top of this file. Other tensors get AdamW, with betas (0.9, 0.95) and eps 1e-8.

    Args:
        params: a module, whose tensors are routed by role, or parameters or groups, which are routed by shape
            unless a group sets "matrix".
        eps, max_eps: the range of the damping. None is 1e-9 and 3e-7 if it is absolute, and 1e-4 and 3e-2 if relative.
        damping: "absolute", the paper's, is in units of squared gradient, so tune it for each workload.
            "relative", our own, is in units of each factor's mean eigenvalue at its last refresh.
        grafting: False omits D, makes step 1 a check, and gives `lr` another scale.
        bias_correction: divides L, R and V by 1 − β2ᵗ, and M by 1 − β1ᵗ.
        refresh: False caps ε at `max_eps` and never refreshes after the first check.
        routing: "all" puts every tensor under this rule; a vector has a left factor alone.
        options: see `MatrixOptimizer`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> optimizer = FOAM(model, check_every=1)
        >>> model(torch.randn(16, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> [(factor.name, factor.side, factor.refreshes) for factor in optimizer.factor_stats()]
        [('0.weight', 'left', 1), ('0.weight', 'right', 1)]

    Reference:
        Nam and Ahn, ICML 2026, arXiv 2606.02365.
    """

    matrix_rule = UpdateRule(AdaptiveDamping(), Descent())

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.95, 0.995),
        weight_decay: float = 4.2e-4,
        eps: float | None = None,
        max_eps: float | None = None,
        tau: float = 0.75,
        check_every: int = 20,
        root: float = 2,
        block_size: int = 1024,
        grafting: bool = True,
        bias_correction: bool = True,
        refresh: bool = True,
        routing: str = "hidden",
        damping: str = "absolute",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            **resolve_damping_defaults(damping, eps, max_eps),
            tau=tau,
            check_every=check_every,
            root=root,
            block_size=block_size,
            grafting=grafting,
            bias_correction=bias_correction,
            refresh=refresh,
            routing=routing,
            **options,
        )
