import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.tracking.layer_series import LayerSeries
from tests.synthetic_branches import STATISTICS, build_layer_rows

MAX_KEYS_PER_STATISTIC = 31  # as documented

matrix_names = st.builds(
    "{}.{}.{}.weight".format, st.sampled_from("abc"), st.integers(0, 99), st.integers(0, 40).map(hex)
)


def test_small_model_has_a_series_for_each_matrix():
    values = LayerSeries().summarize_layers(build_layer_rows(10, layer_count=2))
    assert len(values) == 13 * len(STATISTICS)
    assert (values["layer_update_rms/blocks.1.key"], values["layer_weight_rms/embedding"]) == (1020, 10)


def test_deep_model_has_medians_by_role_and_by_depth():
    values = LayerSeries().summarize_layers(build_layer_rows(1, layer_count=36))
    series = {key.partition("/")[2]: value for key, value in values.items() if key.startswith("layer_update_rms/")}
    assert len(series) == 7 + 12 and len(values) == len(series) * len(STATISTICS)
    assert series["blocks.all.key"] == 1752  # between depths 17 and 18
    assert (series["blocks.00-02"], series["blocks.33-35"], series["embedding"]) == (103.5, 3403.5, 1)


def test_factors_are_pooled_by_matrix():
    rows = [
        {"step": 5, "name": "up.weight", "side": side, "damping": damping, "refreshes": refreshes, "checks": 4}
        for side, damping, refreshes in [("left", 1e-2, 1), ("right", 1e-6, 3)]
    ]
    assert LayerSeries().summarize_factors(rows) == pytest.approx({"layer_damping/up": 1e-4, "layer_refreshes/up": 4})


def test_missing_values_are_left_out():
    row = {"step": 1, "name": "w", "update_rms": 0.0, "update_stable_rank": math.nan, "update_weight_cosine": None}
    assert LayerSeries().summarize_layers([row]) == {"layer_update_rms/w": 0.0}


@given(st.lists(st.lists(matrix_names, min_size=25, max_size=90, unique=True), min_size=1, max_size=3))
def test_key_count_is_bounded_for_any_names_at_any_step(names_by_step):
    series, keys = LayerSeries(), set()
    for names in names_by_step:
        keys |= series.summarize_layers([{"name": name, "weight_rms": 1.0} for name in names]).keys()
    assert 0 < len(keys) <= MAX_KEYS_PER_STATISTIC
