"""The test of FOAM's proxy, against plain references."""

import numpy as np
import pytest

from runner.reproduce import proxy


@pytest.mark.parametrize("root", [2, 4])
@pytest.mark.parametrize("damping", [1e-8, 1e-2])
def test_the_proxy_studys_scores_are_those_of_the_roots_themselves(root, damping):
    drawn = proxy.sample_matrices(12, 1.5, 1e-2, trial=0)
    d, q, new = (tensor.numpy() for tensor in drawn)
    old, identity = q @ np.diag(d) @ q.T, np.eye(12)
    assert np.linalg.eigvalsh(old)[::-1] == pytest.approx(np.arange(1, 13) ** -1.5)
    assert np.linalg.norm(new - old) == pytest.approx(1e-2 * np.linalg.norm(old))

    def compute_power(matrix, exponent):
        u, s, vh = np.linalg.svd(matrix + damping * identity)
        return u * s**exponent @ vh

    stale, whitening, damped = (
        compute_power(old, -1 / root),
        compute_power(old, -0.5),
        q.T @ (new + damping * identity) @ q,
    )
    expected = [
        np.linalg.norm(compute_power(new, -1 / root) - stale) / np.linalg.norm(stale),
        np.linalg.norm(stale, 2) / np.linalg.norm(stale) * np.linalg.norm(whitening @ (new - old) @ whitening) / root,
        np.linalg.norm(damped * (1 - identity)) / np.linalg.norm(damped),
    ]
    assert proxy.compute_scores(*drawn, [root], [damping])[0, 0].tolist() == pytest.approx(expected, rel=1e-8)


def test_agreement_on_a_case_worked_on_paper():
    error = np.arange(1.0, 11.0)
    agreement = proxy.measure_agreement(error, 2 * error[[0, 1, 2, 3, 4, 5, 6, 8, 7, 9]], np.ones(10))
    assert (
        agreement["auc"] == 15 / 16 and agreement["rival auc"] == 0.5
    )  # one of the 2 × 8 pairs is the wrong way round
    assert agreement["spearman"] == pytest.approx(1 - 6 * 2 / (10 * 99))
    assert (agreement["median ratio"], agreement["largest ratio"]) == (0.5, 9 / 16)
