"""checkpoint.pt, which is written atomically and read with `weights_only=True`."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError
from runner.runs.records import FORMAT, check_format
from runner.system.files import atomic_write


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_write(path) as temp_path, temp_path.open("wb") as file:
        torch.save({"format": FORMAT, **state}, file)


def load_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    """With `mmap`, the tensors are backed by the file, so the caller must copy those that it keeps."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip():
                raise zipfile.BadZipFile("checksum mismatch")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        version = state["format"]
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged ({cause}). Restore it, or delete its directory to restart") from None
    check_format(path, version)
    return state


def is_finite(tensors: Iterable[Tensor]) -> bool:
    """Return True if no element of `tensors` is NaN or infinite."""
    float_tensors = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel())
    return all(low.isfinite() and high.isfinite() for low, high in map(torch.aminmax, float_tensors))
