"""The update rules, one matrix at a time in NumPy float64. Shares no code with the package."""

import numpy as np


def to_matrix(array):
    array = np.atleast_1d(np.squeeze(array))
    return array.reshape(len(array), -1)


def compute_polar(m, method):
    if method == "svd":
        u, s, vt = np.linalg.svd(m, full_matrices=False)
        is_nonzero = s > max(m.shape) * np.finfo(float).eps * s[0]
        return u[:, is_nonzero] @ vt[is_nonzero]
    is_tall = m.shape[0] > m.shape[1]
    x = (m.T if is_tall else m) / (np.linalg.norm(m) + 1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return x.T if is_tall else x


def iter_normuon_updates(gradients, options, beta2):
    m = v = 0
    for g in gradients:
        m = options["momentum"] * m + (1 - options["momentum"]) * g
        p = compute_polar(
            options["momentum"] * m + (1 - options["momentum"]) * g if options.get("nesterov") else m, options["polar"]
        )
        v = beta2 * v + (1 - beta2) * (p**2).mean(axis=1, keepdims=True)
        u = p / (np.sqrt(v) + options["eps"]) if options["row_norm"] else p
        yield 0.2 * np.sqrt(g.size) * u / max(np.linalg.norm(u), 1e-12)


def run_sf_normuon(w, gradients, options, lrs=None, beta1s=None):
    """Returns x and y."""
    x = y = z = w
    s = largest_r = 0
    for t, u in enumerate(iter_normuon_updates(gradients, options, options["betas"][1]), 1):
        lr, beta1 = lrs[t - 1] if lrs else options["lr"], beta1s[t - 1] if beta1s else options["betas"][0]
        r = lr * min(1, t / options["warmup_steps"]) if options["warmup_steps"] else lr
        z = (
            z
            - (r if options["warmup_decay"] else lr)
            * options["weight_decay"]
            * (z if options["decay_at"] == "z" else y)
            - r * u
        )
        largest_r = max(largest_r, r)
        s += largest_r**2
        c = largest_r**2 / s if s else 0
        x = (1 - c) * x + c * z
        y = (1 - beta1) * z + beta1 * x
    return x, y


def run_normuon(w, gradients, options):
    for u in iter_normuon_updates(gradients, options, options["beta2"]):
        w = w - options["lr"] * (u + options["weight_decay"] * w)
    return w


class Factor:
    def __init__(self, options):
        self.options, self.statistic, self.q, self.damping, self.refreshes = options, 0, None, options["eps"], 0

    def run_check(self, a):
        options, p = self.options, self.options["root"]
        refresh = self.q is None
        if not refresh:
            w = self.d + self.damping * self.unit
            drift = (self.q.T @ a @ self.q - np.diag(self.d)) / np.sqrt(np.outer(w, w))
            h = (w ** (-1 / p)).max() / np.linalg.norm(w ** (-1 / p)) * np.linalg.norm(drift) / p
            candidate = max(options["eps"], self.damping * h / options["tau"])
            self.damping = min(candidate, options["max_eps"])
            refresh = candidate > options["max_eps"] and options["refresh"]
        if refresh:
            d, self.q = np.linalg.eigh(a)
            self.d, self.damping = d - min(0, d.min()), options["eps"]
            self.unit = self.d.mean() if options["damping"] == "relative" else 1
            self.refreshes += 1
        self.root = self.q @ np.diag((self.d + self.damping * self.unit) ** (-1 / p)) @ self.q.T


def run_foam_block(w, gradients, options, is_vector, lrs):
    beta1, beta2 = options["betas"]
    factors = [Factor(options)] if is_vector else [Factor(options), Factor(options)]
    m = v = 0
    for t, g in enumerate(gradients, 1):
        c1, c2 = (1 - beta1**t, 1 - beta2**t) if options["bias_correction"] else (1, 1)
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        for factor, gram in zip(factors, [g @ g.T, g.T @ g], strict=False):
            factor.statistic = beta2 * factor.statistic + (1 - beta2) * gram
            if t % options["check_every"] == 0 or (t == 1 and not options["grafting"]):
                factor.run_check(factor.statistic / c2)
        s = d = m / c1 / (np.sqrt(v / c2) + 1e-9)
        if factors[0].q is not None:
            s = factors[0].root @ (m / c1) if is_vector else factors[0].root @ (m / c1) @ factors[1].root
            if options["grafting"]:
                s = s * np.linalg.norm(d) / (np.linalg.norm(s) + 1e-16)
        w = w - (lrs[t - 1] if lrs else options["lr"]) * (s + options["weight_decay"] * w)
    return w, factors


def run_foam(w, gradients, options, lrs=None):
    """Returns the weights and the factors."""
    result, factors, size = w.copy(), [], options["block_size"]
    for i in range(0, w.shape[0], size):
        for j in range(0, w.shape[1], size):
            block = np.s_[i : i + size, j : j + size]
            result[block], block_factors = run_foam_block(
                w[block], [g[block] for g in gradients], options, w.shape[1] == 1, lrs
            )
            factors += block_factors
    return result, factors


def run_sf_foam(w, gradients, options):
    """Returns x and y. FOAM's step t is measured as its displacement of zero weights, with lr 1 at t and 0 before."""
    foam_options = options | {"betas": (options["momentum"], options["betas"][1]), "weight_decay": 0}
    foam_options |= dict.fromkeys(["grafting", "bias_correction", "refresh"], True)
    x, z, s = w, w, 0
    for t in range(1, len(gradients) + 1):
        step = -run_foam(0 * w, gradients[:t], foam_options, [0] * (t - 1) + [1])[0]
        r = options["lr"] * min(1, t / options["warmup_steps"])
        z = z - options["lr"] * options["weight_decay"] * z - r * step
        s += r**2
        x = x + r**2 / s * (z - x)
    return x, (1 - options["betas"][0]) * z + options["betas"][0] * x


def run_amuse(w, gradients, options):
    """Returns x and y."""
    y, z, s, m, beta = w, w, 0, 0, options["betas"][0]
    for t, g in enumerate(gradients, 1):
        r = options["lr"] * min(1, t / options["warmup_steps"])
        s += r**2
        c = r**2 / s
        if t <= options["warmup_steps"]:
            c0 = c
        else:
            beta = 1 - (1 - options["betas"][0]) * (c * (1 - c0) / (c0 * (1 - c))) ** options["rho"]
        x = y + (1 - 1 / beta) * (z - y)
        m = options["momentum"] * m + (1 - options["momentum"]) * g
        u = compute_polar(options["momentum"] * m + (1 - options["momentum"]) * g, options["polar"])
        z = (1 - r * options["weight_decay"]) * z - 0.2 * r * np.sqrt(max(w.shape)) * u
        x = (1 - c) * x + c * z
        y = (1 - beta) * z + beta * x
    return x, y


def run_ademamix(w, gradients, options):
    (beta1, beta2), m, n, v = options["betas"], 0, 0, 0
    for t, g in enumerate(gradients, 1):
        alpha, beta3 = options["alpha"] * min(1, t / options["alpha_warmup"]), options["beta3"]
        if t < options["beta3_warmup"]:  # in the paper's closed form
            start, end, fraction = np.log(beta1), np.log(beta3), t / options["beta3_warmup"]
            beta3 = np.exp(start * end / ((1 - fraction) * end + fraction * start))
        m, n, v = beta1 * m + (1 - beta1) * g, beta3 * n + (1 - beta3) * g, beta2 * v + (1 - beta2) * g**2
        u = (m / (1 - beta1**t) + alpha * n) / (np.sqrt(v / (1 - beta2**t)) + options["eps"])
        w = w - options["lr"] * (u + options["weight_decay"] * w)
    return w


def run_kl_soap(w, gradients, options):
    """With explicit inverses, and the momentum in the unrotated basis."""
    (beta1, beta2), (rows, columns), g = options["betas"], w.shape, gradients[0]
    left, right = (1 - beta2) * g @ g.T / columns, (1 - beta2) * g.T @ g / rows
    ql, qr = np.linalg.eigh(left)[1][:, ::-1], np.linalg.eigh(right)[1][:, ::-1]
    dl, dr, m, v = np.full(rows, 0.1), np.full(columns, 0.1), 0, 0
    for t, g in enumerate(gradients[1:], 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (ql.T @ g @ qr) ** 2
        w = (1 - options["lr"] * options["weight_decay"]) * (
            w - options["lr"] * ql @ (ql.T @ m @ qr / (np.sqrt(v) + options["eps"])) @ qr.T
        )
        new_left, new_right = g @ (qr / dr) @ qr.T @ g.T / columns, g.T @ (ql / dl) @ ql.T @ g / rows
        left, right = beta2 * left + (1 - beta2) * new_left, beta2 * right + (1 - beta2) * new_right
        dl = np.maximum(beta2 * dl + (1 - beta2) * np.diag(ql.T @ new_left @ ql), max(10, rows) ** -2)
        dr = np.maximum(beta2 * dr + (1 - beta2) * np.diag(qr.T @ new_right @ qr), max(10, columns) ** -2)
        if t % options["check_every"] == 0:
            ql, qr = np.linalg.qr(left @ ql)[0], np.linalg.qr(right @ qr)[0]
    return w


def run_soap(w, gradients, options):
    """With the momentum in the unrotated basis, as the paper writes it."""
    beta1, beta2 = options["betas"]
    left = right = m = 0
    v = np.zeros_like(w)
    for t, g in enumerate(gradients):
        left, right = beta2 * left + (1 - beta2) * g @ g.T, beta2 * right + (1 - beta2) * g.T @ g
        w = w * (1 - options["lr"] * options["weight_decay"])
        if t == 0:
            ql, qr = np.linalg.eigh(left)[1][:, ::-1], np.linalg.eigh(right)[1][:, ::-1]
            continue
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (ql.T @ g @ qr) ** 2
        rotated = ql.T @ m @ qr / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + options["eps"])
        w = w - options["lr"] * ql @ rotated @ qr.T
        if (t + 1) % options["check_every"] == 0:
            rows, columns = np.argsort(-np.diag(ql.T @ left @ ql)), np.argsort(-np.diag(qr.T @ right @ qr))
            v = v[rows][:, columns]
            ql, qr = np.linalg.qr(left @ ql[:, rows])[0], np.linalg.qr(right @ qr[:, columns])[0]
    return w
