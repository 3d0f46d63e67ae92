"""Read a bank of tasks from a text, CSV or JSONL file."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from opsarena.envs.delegation.tasks import CLASSES, MOST_NEEDS
from opsarena.errors import UsageError, unknown
from opsarena.files import read_text

SPLITS = ("training", "validation", "test")
COLUMNS = ("task", "class", "needs", "split")
SHORT_SPLITS = {"train": "training", "val": "validation", "valid": "validation", "dev": "validation"}
SEPARATORS = ",;\t|"
MOST_TASKS, LONGEST_TASK = 20_000, 2_000

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each task's line number, and its values by column."""


class Entry(NamedTuple):
    text: str
    size: int | None  # how many specialists it needs
    needs: frozenset[str]  # which, if the file says
    split: str | None


def read_entries(path: Path, specialists: Collection[str]) -> list[Entry]:
    """A task that is repeated counts once, so that it cannot fall in two splits."""
    readers = {".txt": _text_rows, ".csv": _table_rows, ".tsv": _table_rows, ".jsonl": _json_rows}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: a bank's name must end in one of {', '.join(readers)}.")
    lines = io.StringIO(read_text(path)).readlines()
    found: dict[str, tuple[int, Entry]] = {}
    try:
        for line, row in readers[path.suffix.lower()](lines):
            entry = _entry(line, row, specialists)
            first_line, first = found.setdefault(entry.text.casefold(), (line, entry))
            if first != entry._replace(text=first.text):
                raise _problem(line, f"this task is on line {first_line} too, with other labels.")
            if len(found) > MOST_TASKS:
                raise _problem(line, f"a bank holds at most {MOST_TASKS:,} tasks.")
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from error
    if not found:
        raise UsageError(f"{path} has no tasks.")
    if len({entry.split is None for _, entry in found.values()}) > 1:
        line = next(line for line, entry in found.values() if entry.split is None)
        raise UsageError(f"{path}, line {line}: no split. Give one for every task, or for none.")
    return [entry for _, entry in found.values()]


def _text_rows(lines: list[str]) -> Rows:
    return ((number, {"task": line}) for number, line in enumerate(lines, 1) if line.strip())


def _json_rows(lines: list[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise _problem(number, f"not JSON ({error.msg}). Write one object on each line.") from error
        if not isinstance(row, dict):
            raise _problem(number, 'expected an object, such as {"task": "Add a search box"}.')
        yield number, dict(zip(_columns(number, list(row)), row.values(), strict=True))


def _table_rows(lines: list[str]) -> Rows:
    start, separator = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        columns = _columns(number, next(reader))
        number = start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise _problem(number, f"more cells than columns. Quote any text that holds {separator!r}.")
            if any(cell.strip() for cell in cells) and list(map(_key, cells)) != columns:
                yield number, dict(zip(columns, cells, strict=False))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise _problem(number, f"{error}. Check the quotation marks.") from error


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The index of the first line that has a `task` column, and its separator. Titles may come before."""
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            if "task" in (_key(cell).strip('"') for cell in line.split(separator)):
                return index, separator
    raise _problem(1, "expected a header with a column named 'task'.")


def _columns(line: int, names: list[str]) -> list[str]:
    columns = list(map(_key, names))
    for column in COLUMNS:
        if columns.count(column) > 1:
            raise _problem(line, f"'{column}' is there twice.")
        if column not in columns and (near := get_close_matches(column, columns, n=1, cutoff=0.8)):
            raise _problem(line, f"unknown column '{near[0]}'. Did you mean '{column}'?")
    return columns


def _entry(line: int, row: dict[str, Any], specialists: Collection[str]) -> Entry:
    text = unicodedata.normalize("NFC", " ".join(_words(line, row, "task").split()))
    if not 0 < len(text) <= LONGEST_TASK:
        raise _problem(line, f"'task' must have 1 to {LONGEST_TASK:,} characters, and has {len(text):,}.")
    names = re.findall(r"[^\s,;|]+", _words(line, row, "needs"))
    needs = frozenset(_among(line, "specialist", name, specialists) for name in names)
    if len(needs) > MOST_NEEDS:
        raise _problem(line, f"a task needs at most {MOST_NEEDS} specialists, not {len(needs)}.")
    size = len(needs) or None
    if named := _words(line, row, "class"):
        size = 1 + CLASSES.index(_among(line, "class", named, CLASSES))
        if needs and size != len(needs):
            raise _problem(line, f"class '{named}' needs {size} specialists, but 'needs' has {len(needs)}.")
    split = _key(_words(line, row, "split"))
    split = SHORT_SPLITS.get(split, split)
    return Entry(text, size, needs, _among(line, "split", split, SPLITS) if split else None)


def _words(line: int, row: dict[str, Any], column: str) -> str:
    """A cell's text; that of a list of texts, joined."""
    value = row.get(column)
    parts = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise _problem(line, f"'{column}' must be text, not {value!r}.")
    return " ".join(parts).strip()


def _among(line: int, kind: str, name: str, known: Collection[str]) -> str:
    if _key(name) not in known:
        raise _problem(line, str(unknown(kind, name, known)))
    return _key(name)


def _key(name: str) -> str:
    return name.strip().lower()


def _problem(line: int, message: str) -> UsageError:
    return UsageError(f"line {line}: {message}")
