"""Hydra's config composition, for use from Python."""

from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from runner.config import Config, parse_config
from runner.errors import UserError
from runner.launch.config_source import register_config_source
from runner.launch.overrides import normalize_overrides, quote_value
from runner.runs.redaction import SecretRedactor

PACKAGE_DIRECTORY = Path(__file__).parents[1]
CONFIG_DIRECTORY = PACKAGE_DIRECTORY / "conf"  # in a wheel
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = PACKAGE_DIRECTORY.parent / "conf"  # in a clone


def compose_config(overrides: list[str], config_dir: Path | None = None) -> Config:
    """Return the validated config of a single run with these `overrides`."""
    job_config, hydra_config = compose_job(overrides, config_dir)
    return parse_config(job_config, hydra_config, SecretRedactor.from_config(job_config))


def compose_job(overrides: list[str], config_dir: Path | None) -> tuple[DictConfig, Any]:
    """Return the job's config and the `hydra` node, as `hydra.main` would compose them."""
    overrides = normalize_overrides(overrides)
    if config_dir:
        if not config_dir.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a directory")
        overrides.append(f"hydra.searchpath=[{quote_value(f'file://{config_dir.resolve()}')}]")
    register_config_source()
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = hydra.compose("config", overrides, return_hydra_config=True)
    HydraConfig.instance().set_config(config)  # for ${hydra:…}
    with open_dict(config):
        return config, config.pop("hydra")
