"""A visitor's own data. It is kept among the runs, since resuming a run reads it again."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opsarena.apps.web.commands import quoted
from opsarena.errors import UsageError
from opsarena.files import replacing

LARGEST = "1gb"
REWARDS = {
    "exact_match": "the reply is the answer",
    "last_number": "its last number is the answer's",
    "math": "it is mathematically equal to the answer",
    "regex": "it matches the regex column",
    "json_schema": "it meets the json_schema column",
}


class Upload(NamedTuple):
    label: str
    env: str
    key: str
    about: str  # Markdown
    several: bool = False

    def words(self, files: Sequence[str], root: Path) -> list[str]:
        if not files or (len(files) > 1 and not self.several):
            raise UsageError(f"Upload {'your files first' if self.several else 'one file'} for {self.label}.")
        folder = keep(list(map(Path, files)), root)
        return [f"env={self.env}", f"{self.key}={quoted(folder if len(files) > 1 else folder / Path(files[0]).name)}"]


UPLOADS = {
    "prompt file": Upload(
        "your prompt file",
        "prompts",
        "env.data",
        "One CSV, JSONL or Parquet file with a `prompt` column and, for most rewards, an `answer` column. A language "
        "model learns from the rewards, and is tested on a tenth of the prompts that it never saw.",
    ),
    "load traces": Upload(
        "your fleet's CPU history",
        "cloud",
        "env.traces",
        "One CSV for each machine, with a time and a CPU percentage on each row, and named for the machine; or one "
        "table that also has a `resource` column. Add an `inventory.csv` of each `resource` with its `size`, `price` "
        "and `critical`, if you have one. You get a backtest on the latest part, and a plan of changes.",
        several=True,
    ),
    "case log": Upload(
        "your office's case log",
        "gov",
        "env.cases",
        "One CSV with a row for each case (`arrived`, `closed`, and if you have them `service` and `deadline`), or "
        "for each event (`case` and `time`, or XES's names). You get a backtest on the latest part.",
    ),
}


def keep(files: Sequence[Path], root: Path) -> Path:
    """Copy the files under their own names, which may name resources. The same upload gives the same folder."""
    digest = hashlib.sha256()
    for file in sorted(files, key=lambda file: file.name):
        if sum(other.name == file.name for other in files) > 1:
            raise UsageError(f"Two of the files are named {file.name}. Rename or remove one.")
        with file.open("rb") as content:
            digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
    folder = root / "uploads" / digest.hexdigest()[:12] / "uploaded"
    if not folder.exists():
        with replacing(folder) as draft:
            draft.mkdir()
            for file in files:
                shutil.copyfile(file, draft / file.name)
    return folder
