"""Exports a model's weights to a safetensors file, and loads weights into a model."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from optimizers.engine.shards import to_full_tensor
from optimizers.scaling import add_saved_multipliers
from runner.errors import UserError
from runner.runs import records
from runner.runs.checkpoint import is_finite
from runner.system.files import atomic_write

METADATA_KEY = "run"  # a single key, since safetensors writes several in a nondeterministic order
TOKENIZER_DIRECTORY = "tokenizer"  # in the run directory
MAX_REPORTED_MISMATCHES = 5


def export_weights(path: Path, state: dict[str, Tensor], step: int, arguments: str | None, facts: str) -> None:
    """Write `state` to `path`, unless it holds a value that is not finite.

    Args:
        arguments: the model's data-dependent constructor arguments as JSON, so that loading it needs no data.
        facts: the `WeightMetadata` as JSON, which `init_from` validates.
    """
    # Copy each tensor: safetensors rejects tied tensors, and `load_state_dict` requires every name.
    tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}
    fields = {"step": str(step), "facts": facts} | ({"arguments": arguments} if arguments else {})
    if is_finite(tensors.values()):
        with atomic_write(path) as temp_path:
            temp_path.write_bytes(save(tensors, {METADATA_KEY: json.dumps(fields)}))


def read_export_header(path: Path) -> dict[str, str]:
    """Return the fields that `export_weights` stored, or {} if `path` is missing or not a safetensors file."""
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
        return json.loads(header[METADATA_KEY]) if METADATA_KEY in header else header  # format 1 stores only "step"
    except (OSError, SafetensorError, ValueError):
        return {}


def resolve_weights_path(file_or_directory: str | Path) -> Path:
    """Return the path of a file as it is, and for a directory the path of its model.safetensors."""
    path = Path(file_or_directory).expanduser()
    if not path.exists():
        raise UserError(f"there is no run or file {path}")
    if path.is_dir() and not (path / records.MODEL).is_file():
        raise UserError(f"{path} has no {records.MODEL}. Give the directory of one run that has ended or stopped")
    return path / records.MODEL if path.is_dir() else path


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or a state dict that `torch.save` wrote, without executing code from it."""
    try:
        tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"{path} is not a safetensors file or a saved state dict ({cause})") from None
    if not isinstance(tensors, Mapping) or not all(isinstance(value, Tensor) for value in tensors.values()):
        advice = f" Give its directory, or {records.MODEL}" if path.name == records.CHECKPOINT else ""
        raise UserError(f"{path} is not a mapping from names to tensors.{advice}")
    return dict(tensors)


def load_into_model(model: nn.Module, tensors: dict[str, Tensor], source_path: Path) -> None:
    """Load `tensors` strictly, except that a group of tied tensors needs only one of its names."""
    model.load_state_dict(match_tensors(model, tensors, source_path))


def match_tensors(model: nn.Module, tensors: dict[str, Tensor], source_path: Path) -> dict[str, Tensor]:
    """Return the value in `tensors` for each name in the model's state, or raise an error that lists the mismatches."""
    add_saved_multipliers(model, tensors)  # the logit multiplier of `scaling.base_width` belongs to the weights
    state = model.state_dict(keep_vars=True)
    values_by_id = {id(state[name]): tensors[name] for name in state if name in tensors}
    mismatches = [
        f"{name} is {_format_shape(tensors[name])} there, and {_format_shape(state[name])} in the model"
        for name in state
        if name in tensors and tensors[name].shape != state[name].shape
    ]
    mismatches += [f"{name} is missing" for name in state if id(state[name]) not in values_by_id]
    mismatches += [f"the model has no {name}" for name in tensors if name not in state]
    if not mismatches:
        for name, tensor in tensors.items():
            tied_value = values_by_id[id(state[name])]
            if tensor is not tied_value and not torch.equal(tensor, tied_value):
                mismatches.append(f"{name} differs from the tensor that the model ties it to")
    if mismatches:
        reported, omitted = mismatches[:MAX_REPORTED_MISMATCHES], mismatches[MAX_REPORTED_MISMATCHES:]
        suffix = f"; and {len(omitted)} more" if omitted else ""
        raise UserError(f"{source_path} does not fit the model: {'; '.join(reported)}{suffix}")
    return {name: values_by_id[id(tensor)] for name, tensor in state.items()}


def compute_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors.values():
        hasher.update(to_full_tensor(tensor.detach()).to("cpu", torch.float32).contiguous().flatten().numpy().data)
    return hasher.hexdigest()[:16]


def _format_shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "a scalar"
