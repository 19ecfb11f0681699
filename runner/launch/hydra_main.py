"""`hydra.main`, without the extra composition that it makes only to read `hydra.mode`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hydra
from hydra._internal import hydra as hydra_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.launch.compose import CONFIG_DIRECTORY
from runner.launch.config_source import register_config_source


def run_hydra_main(task_function: Callable[[DictConfig], float]) -> None:
    """Parse `sys.argv`, and call `task_function` with the config of each job."""
    register_config_source()
    vars(hydra_module)["Hydra"] = _SingleCompositionHydra  # hydra.main has no argument for this class
    try:
        hydra.main(config_path=str(CONFIG_DIRECTORY), config_name="config", version_base="1.3")(task_function)()
    finally:
        vars(hydra_module)["Hydra"] = Hydra


class _PrefetchingConfigLoader(ConfigLoaderImpl):
    prefetched_config: DictConfig | None = None  # if set, the result of the next `load_configuration`

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        config, self.prefetched_config = self.prefetched_config, None
        return super().load_configuration(*args, **kwargs) if config is None else config


class _SingleCompositionHydra(Hydra):
    config_loader: _PrefetchingConfigLoader

    def __init__(self, task_name: str, config_loader: ConfigLoader) -> None:
        super().__init__(task_name, _PrefetchingConfigLoader(config_loader.get_search_path()))

    def get_mode(self, config_name: str | None, overrides: list[str]) -> RunMode | None:
        """Hydra calls `run` or `multirun` next, with the same arguments. For None it follows `--multirun`."""
        if get_args_parser().parse_args().multirun:
            return None
        # Composing fails for a sweep override, which is valid if a config sets `hydra.mode=MULTIRUN`.
        # `run` composes again, and so raises any other error.
        with suppress(Exception):
            config = self.config_loader.load_configuration(config_name, overrides, RunMode.RUN)
            if config.hydra.mode != RunMode.MULTIRUN:
                self.config_loader.prefetched_config = config
                return RunMode.RUN
        return super().get_mode(config_name, overrides)
