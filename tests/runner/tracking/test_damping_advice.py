import pytest

from tests.conftest import TEXT_RUN

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["optimizer.eps=1", "optimizer.max_eps=10"], "swamps the factors"),
        (["optimizer.eps=1e-20", "optimizer.max_eps=2e-20", "optimizer.tau=1e-3"], "refresh at every check"),
        (["optimizer.damping=relative"], None),
        ([], None),
    ],
)
def test_badly_scaled_absolute_damping_is_reported_once(runner, overrides, advice):
    outcome = runner(*TEXT_RUN, "optimizer=foam", "optimizer.check_every=1", *overrides)
    assert outcome.out.count("set optimizer.damping=relative") == bool(advice) and (advice or "") in outcome.out
    assert any(row["mean_eigenvalue"] > 0 for row in outcome.run.read_records("factors.jsonl"))
    if "optimizer.damping=relative" in overrides:  # the values that were tuned for absolute damping do not apply
        assert [outcome.run.summary["settings"]["optimizer"][key] for key in ("eps", "max_eps")] == [1e-4, 3e-2]
