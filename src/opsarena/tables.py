"""Read rows from CSV and JSON files as people and spreadsheets save them. A cell of a CSV file is always text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from opsarena.errors import UsageError

SPLITS = {
    **dict.fromkeys(["train", "training"], "training"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SEPARATORS = ",;\t|"
FENCE = "```"
MOST_TITLES = 50  # lines above a header
LONGEST_CELL = 2**24  # characters

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each row's line number, and its values by column."""

Check = Callable[[int, list[str]], None]
"""Given a line number and the columns named there, it raises if they will not do."""


def key(name: str) -> str:
    """Names that differ only in case or padding are the same name."""
    return name.strip().lower()


def problem(line: int, message: str) -> UsageError:
    """The caller puts the file's name in front."""
    return UsageError(f"line {line}: {message}")


def require_distinct(line: int, columns: list[str]) -> None:
    seen = set()
    for name in filter(None, map(key, columns)):
        if name in seen:
            raise problem(line, f"'{name}' is there twice.")
        seen.add(name)


def json_rows(text: str, check: Check = require_distinct) -> Rows:
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise problem(number, f"not JSON ({cause}). Write one object on each line.") from error
        if not isinstance(row, dict):
            raise problem(number, 'expected an object, such as {"column": "value"}.')
        check(number, list(row))
        yield number, row


def table_rows(text: str, expected: Sequence[str], tabs: bool = False, check: Check = require_distinct) -> Rows:
    """The header has the first of the `expected` columns, and may have the others. Titles may come before it.

    `tabs` says that tabs separate the cells, for a header that has only one and so cannot show it.
    """
    lines = io.StringIO(text).readlines()
    start, separator = _find_header(lines, list(map(key, expected)), "\t" * tabs + SEPARATORS)
    if start and lines[start - 1].startswith(FENCE) and text.rstrip().endswith(f"\n{FENCE}"):  # copied from a chat
        lines = io.StringIO(text.rstrip().removesuffix(FENCE)).readlines()
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        columns = [name.strip() for name in next(reader)]
        check(number, columns)
        header, number = list(map(key, columns)), start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise problem(number, f"more cells than columns. Quote any text that holds {separator!r}.")
            if any(cell.strip() for cell in cells) and list(map(key, cells)) != header:
                padded = cells + [""] * len(columns)
                yield number, {name: cell.strip() for name, cell in zip(columns, padded, strict=False) if name}
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise problem(number, f"{error}. Check the quotation marks.") from error


class _Line(NamedTuple):
    """A line near the top of a file, as one separator divides it."""

    place: int
    separator: str
    names: list[str]  # its cells that are filled
    prose: bool  # a space follows its separator, as in a sentence
    indexed: bool  # its first cell is empty, as in the header that pandas gives an index

    def continues(self, above: "_Line") -> bool:
        alike = above.separator == self.separator and (self.prose or not above.prose)
        as_wide = len(above.names) + above.indexed >= len(self.names)
        return alike and as_wide and above.place < self.place and min(len(above.names), len(self.names)) > 1


def _find_header(lines: list[str], expected: list[str], separators: str) -> tuple[int, str]:
    """The index of the line that names the most `expected` columns, and its separator."""

    def divided(index: int, separator: str) -> _Line:
        bare = re.sub(r'"[^"]*"', lambda quoted: quoted[0].replace(separator, " "), lines[index])
        names = [name for cell in bare.split(separator) if (name := key(key(cell).strip('"')))]
        return _Line(index, separator, names, f"{separator} " in bare, bare.startswith(separator))

    def matches(line: _Line) -> int:
        return len(set(line.names) & set(expected))

    filled = list(islice((index for index, line in enumerate(lines) if line.strip(SEPARATORS + ' "\n')), MOST_TITLES))
    top = [divided(index, separator) for index in filled for separator in separators]
    named = [line for line in top if expected[0] in line.names]
    # Under a line as wide as itself, a lone match is a value in some other table.
    if headers := [line for line in named if matches(line) > 1 or not any(map(line.continues, top))]:
        header = max(headers, key=lambda line: (matches(line), not line.prose))
        return header.place, header.separator
    first, found = (filled[0] + 1, repr(lines[filled[0]].strip()[:200])) if filled else (1, "nothing")
    remedy = f" If line {named[0].place + 1} is the header, delete those above it." if named else ""
    raise problem(first, f"expected a header with a column named '{expected[0]}', and found {found}.{remedy}")
