"""`runner.load`, which rebuilds a trained model from its run directory."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf
from torch import nn

from runner.components import TRANSFORMERS_MODEL, ComponentFactory
from runner.errors import UserError
from runner.runs import migrations, records, summaries, weights
from runner.runs.records import Settings
from runner.system import process

# Exact names, since the prefix runner.models would also admit anything that a module in that package imports.
BUILT_IN_MODELS = {
    "runner.models.gpt.GPT",
    "runner.models.vit.ViT",
    "runner.models.resnet.ResNet18",
    TRANSFORMERS_MODEL,
}


def load(folder: str | Path, config_dir: str | Path | None = None) -> nn.Module:
    """Return a run's trained model, on the CPU and in eval mode. For a schedule-free run, it holds the average x.

    Args:
        folder: a run directory, or one of the exports in it, such as `model-step100.safetensors`.
        config_dir: the directory of the run's plug-ins, as for `--config-dir`. A run's config can name any callable,
            so without this only built-in models are constructed. Pass it only for a run that you trust.
    """
    path = weights.resolve_weights_path(folder)
    summary = records.read_summary(path.parent)
    config = read_config(path.parent)
    metadata = weights.read_export_header(path)
    if config_dir is None:
        _validate_built_in_model(config["model"], path.parent)
    elif not Path(config_dir).expanduser().is_dir():
        raise UserError(f"config_dir={config_dir} is not a directory")
    else:
        process.add_import_path(str(Path(config_dir).expanduser().resolve()))
        config["model"] = _resolve_references(config["model"])
    if path.name == records.MODEL and metadata.get("step", str(summary["step"])) != str(summary["step"]):
        status = f"the run is {summary['status']} at step {summary['step']}"
        warnings.warn(f"{status}, but {path} holds the weights of step {metadata['step']}", stacklevel=2)

    factory, tensors = ComponentFactory("model", config["model"]), weights.read_tensors(path)
    with torch.random.fork_rng(devices=[]):  # initialising the model must not advance the caller's generator
        if "arguments" in metadata:
            arguments = json.loads(metadata["arguments"])
        elif factory.path in BUILT_IN_MODELS:
            arguments = migrations.infer_format1_model_arguments({name: t.shape for name, t in tensors.items()})
        else:  # a format 1 run of a plug-in, whose arguments only the data can supply
            arguments = ComponentFactory("dataset", _resolve_references(config["dataset"])).build().model_arguments
        # Only the config, which has been validated, may enable remote code.
        arguments = {key: value for key, value in arguments.items() if key != "trust_remote_code"}
        model = factory.build(**factory.filter_kwargs(arguments))
    model.to(torch.float64 if "fp64" in summaries.describe_precision(summary) else torch.float32)
    weights.load_into_model(model, tensors, path)
    return model.eval()


def read_config(run_directory: Path) -> Settings:
    path = run_directory / records.CONFIG
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(key), dict) for key in ("model", "dataset")):
        raise UserError(f"{path} is not the config of a run")
    return migrations.rename_moved_targets(config)


def _validate_built_in_model(model_config: Settings, run_directory: Path) -> None:
    """Raise if building the model would run a nested `_target_`, a plug-in or remote code."""
    untrusted = [value for key, value in summaries.flatten_dict(model_config).items() if key.endswith("._target_")]
    if str(model_config.get("_target_")) not in BUILT_IN_MODELS:
        untrusted.append(model_config.get("_target_"))
    if model_config.get("trust_remote_code"):
        untrusted.append(f"the code that comes with {model_config.get('name')}")
    if untrusted:
        raise UserError(
            f"the model of {run_directory} is built by {untrusted[0]}, which is not the project's own."
            " If you trust it, pass config_dir= with the directory of its plug-ins, or any directory if it has none"
        )


def _resolve_references(section: Settings) -> Any:
    """Resolve the `${oc.env:NAME}` references that replace secrets in a recorded config."""
    return OmegaConf.to_container(OmegaConf.create(section), resolve=True)
