"""The records of `env.data`, as they are stored.

`datasets` reads Parquet, Arrow and the Hub, and says which of a folder's files belong to which split. CSV and JSON
files go to `opsarena.tables`, since `datasets` guesses their types: 007 becomes 7, and "2024-01-01" a datetime.
"""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opsarena.deadlines import limit_hub_waits
from opsarena.errors import UsageError
from opsarena.files import read_text
from opsarena.tables import SPLITS, json_rows, key, problem, table_rows

TEXT_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
ARROW_FILES = (".parquet", ".arrow")
LARGEST_FILE = 2**30  # bytes of CSV or JSON
MOST_ROWS = 2_000_000


class Record(NamedTuple):
    origin: str  # such as "tickets.csv, line 12"
    values: dict[str, Any]
    split: str | None  # if it was stored as part of one


def read_records(data: str, subset: str | None, expected: Sequence[str]) -> Iterator[Record]:
    """`expected` are the columns by which a table's header is known."""
    path = Path(data).expanduser()
    if path.is_dir():
        return _folder(path, subset, expected)
    if path.is_file():
        if subset:
            raise UsageError(f"env.subset is for a dataset that has several, and {data} is a single file.")
        if path.suffix.lower() in TEXT_FILES:
            return _text_file(path, path.name, None, expected)
        if path.suffix.lower() in ARROW_FILES:
            return _loaded(path.name, path.suffix.lower()[1:], data_files=glob.escape(str(path)))
        raise UsageError(f"{data}: the name of a prompt file must end in one of {', '.join(TEXT_FILES + ARROW_FILES)}.")
    if path.suffix.lower() in TEXT_FILES + ARROW_FILES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data):
        raise UsageError(f"env.data: there is no file or folder '{data}'. A dataset on the Hub is named OWNER/NAME.")
    return _loaded(data, data, name=subset)


def _folder(folder: Path, subset: str | None, expected: Sequence[str]) -> Iterator[Record]:
    from datasets.data_files import DataFilesDict, get_data_patterns

    card = folder / "README.md"
    has_subsets = subset or (card.is_file() and "\nconfigs:" in read_text(card))
    if has_subsets or any(file.suffix in ARROW_FILES for file in folder.rglob("*")):
        yield from _loaded(folder.name, str(folder), name=subset)
        return
    base = folder.resolve()
    try:
        splits = DataFilesDict.from_patterns(get_data_patterns(str(base)), base_path=str(base))
    except FileNotFoundError as error:
        raise UsageError(f"{folder} holds no data files.") from error
    for split, files in splits.items():
        for file in map(Path, files):
            if file.suffix.lower() in TEXT_FILES:
                yield from _text_file(file, str(file.relative_to(base)), SPLITS.get(split), expected)


def _text_file(path: Path, name: str, split: str | None, expected: Sequence[str]) -> Iterator[Record]:
    text, suffix = read_text(path, LARGEST_FILE), path.suffix.lower()
    try:
        if suffix == ".json" and text.lstrip().startswith("["):
            unit, rows = "row", _json_list(text)
        elif suffix in (".csv", ".tsv"):
            unit, rows = "line", table_rows(text, expected, tabs=suffix == ".tsv")
        else:
            unit, rows = "line", json_rows(text)
        yield from (Record(f"{name}, {unit} {number}", values, split) for number, values in rows)
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from error


def _json_list(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise problem(getattr(error, "lineno", 1), f"not JSON ({getattr(error, 'msg', error)}).") from error
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise UsageError(f'row {number}: expected an object, such as {{"column": "value"}}.')
        yield number, row


def _loaded(label: str, path: str, **options: Any) -> Iterator[Record]:
    import datasets

    limit_hub_waits()
    saved = any(Path(path, file).is_file() for file in ("dataset_dict.json", "state.json"))
    try:
        loaded = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, **options)
    except Exception as error:  # each of its formats and sources has exceptions of its own
        hub = " from the Hub, and there is no such folder here" * (label == path and not Path(path).exists())
        raise UsageError(f"Cannot load {label}{hub}: {error.__cause__ or error}") from error
    parts = {str(name): part for name, part in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}
    if len(parts) > 1 and (others := [name for name in parts if key(name) not in SPLITS]):
        raise UsageError(f"{label} has a split named '{others[0]}'. Splits must be train, validation and test.")
    if sum(map(len, parts.values())) > MOST_ROWS:
        raise UsageError(f"{label} has more than the limit of {MOST_ROWS:,} rows.")
    for name, part in parts.items():
        where = f"{label} ({name})" if len(parts) > 1 else label
        for number, values in enumerate(part.to_list(), 1):
            yield Record(f"{where}, row {number}", values, SPLITS.get(key(name)))
