"""A file such as `mlflow.json`: a run's id in a logger, and how much of `metrics.jsonl` that has."""

import json
from typing import Any

from opsarena.files import read_text, replacing
from opsarena.folder import RunFolder

FORMAT = 1


def read_link(folder: RunFolder, logger: str) -> dict[str, Any]:
    path = folder.path / f"{logger}.json"
    return json.loads(read_text(path)) if path.exists() else {}


def write_link(folder: RunFolder, logger: str, run_id: str, delivered: int) -> None:
    with replacing(folder.path / f"{logger}.json") as draft:
        draft.write_text(json.dumps({"format": FORMAT, "run_id": run_id, "delivered": delivered}), encoding="utf-8")
