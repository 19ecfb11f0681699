"""Detects badly scaled absolute damping. Its unit is squared gradient, so it does not transfer between workloads."""

from statistics import median
from typing import Any

MIN_CHECK_COUNT = 10  # in earlier checks the factors change fast at any damping
MIN_MAX_EPS_RATIO = 1e-4  # max_eps over the mean eigenvalue; relative damping uses 3e-2


def get_damping_advice(factor_stats: list[Any], param_group: dict[str, Any]) -> str | None:
    """Return a warning if `eps` is too large or `max_eps` too small for FOAM's `factor_stats()` at a check."""
    factors = [factor for factor in factor_stats if factor.mean_eigenvalue > 0]
    if not factors or "max_eps" not in param_group or param_group.get("damping", "absolute") != "absolute":
        return None
    eps, max_eps = param_group["eps"], param_group["max_eps"]
    scale = median(factor.mean_eigenvalue for factor in factors)
    always_refreshes = median(factor.refreshes == factor.checks >= MIN_CHECK_COUNT for factor in factors)
    if eps > scale:
        problem = f"optimizer.eps={eps:g} swamps the factors"
    elif always_refreshes and eps < max_eps < MIN_MAX_EPS_RATIO * scale:
        problem = f"optimizer.max_eps={max_eps:g} is so small that most factors refresh at every check"
    else:
        return None
    return (
        f"{problem}: their mean eigenvalue is typically {scale:.1e}. Rescale both, or set optimizer.damping=relative."
    )
