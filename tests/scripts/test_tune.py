"""`python -m scripts.tune`."""

import pytest

from scripts import tune
from tests.conftest import TEXT_RUN


@pytest.mark.slow
def test_tuning_chooses_its_best_trial(tmp_path):
    (arm,) = tune.tune_optimizers(["adamw"], [*TEXT_RUN, "device=cpu"], max_trials=2, jobs=1, output=tmp_path)
    rows = tune.build_trial_rows(arm)
    (chosen,) = [row for row in rows if row["chosen"]]
    assert len(rows) == 2 and chosen["val/loss"].value == min(row["val/loss"].value for row in rows)
    values = tune.build_tuned_values("adamw", arm.search.chosen)
    assert f"optimizer.lr={values['lr']} " in chosen["overrides"] and values["betas"] == [0.9, 0.95]
