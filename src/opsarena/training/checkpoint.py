"""`last.ckpt`: tensors and plain values, so that it loads with `weights_only=True`."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opsarena.errors import UsageError, require_format
from opsarena.files import replacing

FORMAT = 1
_ARRAY = "__array__"  # marks a tensor that stands for a NumPy array


def write_checkpoint(path: Path, state: dict[str, Any], step: int, keep: int) -> None:
    """Beside it go the latest `keep` numbered copies."""
    data = io.BytesIO()  # PyTorch would report a full disk as a fault of its own
    torch.save({"format": FORMAT, **_plain(state)}, data)
    for target in [path, *[path.with_name(f"step-{step:012d}.ckpt")] * bool(keep)]:
        with replacing(target) as draft:
            draft.write_bytes(data.getbuffer())
    for old in sorted(path.parent.glob("step-*.ckpt"))[:-keep]:  # none, if `keep` is 0
        old.unlink()


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # PyTorch writes checksums, but does not check them
                raise zipfile.BadZipFile
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise UsageError(
            f"{path} is damaged. Copy a numbered checkpoint over it, or start a new run with "
            f"init_from={path.parents[1] / 'best'}."
        ) from error
    require_format(path, state.get("format"), FORMAT)
    return _with_arrays(state)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.from_numpy(value.copy())}
    return value.item() if isinstance(value, np.generic) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return value[_ARRAY].numpy() if _ARRAY in value else {key: _with_arrays(item) for key, item in value.items()}
    return [_with_arrays(item) for item in value] if isinstance(value, list) else value
