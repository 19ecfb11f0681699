"""Hydra's modes and options, with a task function that trains nothing."""

import sys
from collections import Counter

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import ConfigCompositionException
from omegaconf import OmegaConf

from runner.launch.hydra_main import run_hydra_main

NO_OP_CALLBACK = "hydra.callbacks.sweep._target_=hydra.experimental.callback.Callback"  # ours sets signal handlers


@pytest.fixture
def call_counts(monkeypatch):
    counts, compose_defaults = Counter(), ConfigLoaderImpl._compose_config_from_defaults_list

    def count_and_compose(*args, **kwargs):
        counts["compose"] += 1
        return compose_defaults(*args, **kwargs)

    monkeypatch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", count_and_compose)
    return counts


@pytest.fixture
def collect_configs(tmp_path, monkeypatch):
    """Return a function from command-line arguments to the resolved config of each job."""

    def collect(*arguments):
        configs = []
        monkeypatch.setattr(sys, "argv", ["runner", *arguments, NO_OP_CALLBACK])
        run_hydra_main(lambda config: configs.append(OmegaConf.to_container(config, resolve=True)))
        return configs

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    return collect


def test_a_single_run_composes_once(collect_configs, call_counts):
    (config,) = collect_configs("optimizer=foam", "wandb.group=${hydra:mode}-${hydra:runtime.choices.optimizer}")
    assert config["wandb"]["group"] == "RunMode.RUN-foam"
    assert call_counts["compose"] == 1


def test_a_sweep_composes_once_and_then_twice_for_each_job(collect_configs, call_counts):
    """Hydra's sweeper composes every job to validate it, before the launcher starts the first."""
    assert [config["seed"] for config in collect_configs("-m", "seed=3,4")] == [3, 4]
    assert call_counts["compose"] == 1 + 2 * 2


@pytest.mark.parametrize(("overrides", "expected_seeds"), [([], [1, 2]), (["seed=3,4"], [3, 4])])
def test_a_config_can_select_multirun_mode(collect_configs, tmp_path, overrides, expected_seeds):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "seeds.yaml").write_text(
        "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}\n"
    )
    configs = collect_configs(f"--config-dir={tmp_path}", "experiment=seeds", *overrides)
    assert [config["seed"] for config in configs] == expected_seeds


def test_a_sweep_override_needs_multirun_mode(collect_configs):
    with pytest.raises(ConfigCompositionException, match="add --multirun"):
        collect_configs("seed=0,1")


def test_cfg_prints_the_config_and_starts_no_job(collect_configs, capsys):
    assert collect_configs("--cfg", "job", "seed=7") == []
    assert "seed: 7\n" in capsys.readouterr().out
