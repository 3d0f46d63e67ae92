"""The few columns that are wanted from a large CSV export, found by what exports usually call them."""

import csv
import gzip
import io
import json
import re
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path

import numpy as np
import pandas as pd

from opsarena.errors import UsageError
from opsarena.tables import MOST_TITLES, SEPARATORS

MOST_ROWS = 10_000_000

Spellings = Mapping[str, tuple[str, ...]]
"""For each role, patterns for the `plain` form of its header, the likeliest first."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    headers: dict[str, str]  # of the roles that were found
    unread: list[str]  # the other headers
    cells: pd.DataFrame  # text, with a column for each role, indexed by line number

    @property
    def roles(self) -> list[str]:
        return [f"{header!r} ({role})" for role, header in self.headers.items()]

    def require(self, sound: pd.Series, role: str, cause: str) -> None:
        """Refuse the first row that is not `sound`."""
        if not sound.all():
            line = sound.index[~sound].min()
            value = self.cells.at[line, role][:100]
            raise UsageError(f"{self.path}, line {line}: {value!r} under {self.headers[role]!r} {cause}")

    def missing(self, role: str, meaning: str) -> UsageError:
        others = ", ".join(map(repr, self.unread[:20])) or "no others"
        return UsageError(
            f"{self.path} has no column for {meaning}. Name it with env.columns.{role}=HEADER; there are {others}."
        )


def plain(header: str) -> str:
    """`CPU use (%)` and `cpu_use` are both `cpuuse`."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", header.lower())


def read_sheet(path: Path, spellings: Spellings, named: Mapping[str, str], spare: str | None = None) -> Sheet:
    """`named` gives the user's own headers. In a table of two columns, an unknown one has the role `spare`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
            return _read(path, lines, spellings, {role: named[role] for role in spellings if role in named}, spare)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _read(path: Path, lines: Iterator[str], spellings: Spellings, named: Mapping[str, str], spare: str | None) -> Sheet:
    top = list(islice(lines, MOST_TITLES))
    start, separator, header = _find_header(path, top, spellings, named)
    places = _places(f"{path}, line {start + 1}", header, spellings, named)
    unread = [place for place, name in enumerate(header) if name and place not in places.values()]
    if spare and spare not in places and len(places) == len(unread) == 1:
        places[spare] = unread.pop()
    numbers, columns = array("q"), {role: list[str]() for role in places}
    for number, row in _rows(path, chain(top[start + 1 :], lines), start + 2, separator, len(header)):
        numbers.append(number)
        for role, place in places.items():
            columns[role].append(row[place])
    cells = pd.DataFrame(columns, index=np.array(numbers), dtype="str").apply(lambda column: column.str.strip())
    headers = {role: header[place] for role, place in places.items()}
    cells = cells[(cells != pd.Series(headers)).any(axis=1)]  # joined exports repeat their header
    if cells.empty:
        raise UsageError(f"{path} has no rows under its header.")
    return Sheet(path, headers, [header[place] for place in unread], cells)


def _find_header(
    path: Path, top: list[str], spellings: Spellings, named: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """The line that names the most roles: its index, its separator and its cells."""
    known = re.compile("|".join(chain(*spellings.values(), (re.escape(plain(name)) for name in named.values()))))
    most, found = (0, 0), None
    for (index, line), separator in product(enumerate(top), SEPARATORS):
        cells = [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=separator), [])]
        filled = [cell for cell in cells if cell]
        count = sum(bool(known.fullmatch(plain(cell))) for cell in filled)
        if count and (count, len(filled)) > most:
            most, found = (count, len(filled)), (index, separator, cells)
    if not found:
        first = next((repr(line.strip()[:200]) for line in top if line.strip()), "nothing")
        raise UsageError(
            f"{path} begins with {first}, and has no header that names {', '.join(spellings)}. "
            "Add one, or give your own as env.columns.NAME=HEADER."
        )
    return found


def _places(where: str, header: list[str], spellings: Spellings, named: Mapping[str, str]) -> dict[str, int]:
    places: dict[str, int] = {}

    def take(role: str, matches: Collection[int]) -> None:
        if len(matches) > 1:
            names = " and ".join(repr(header[place]) for place in matches)
            raise UsageError(f"{where}: {names} could each be the {role}. Keep one, or set env.columns.{role}=HEADER.")
        places.update((role, place) for place in matches)

    for role, name in named.items():
        take(role, [place for place, cell in enumerate(header) if cell.lower() == name.strip().lower()])
        if role not in places:
            names = ", ".join(map(repr, header[:30]))
            raise UsageError(f"{where}: env.columns.{role} is {name!r}, but the columns are {names}.")
    for role, patterns in spellings.items():
        for pattern in patterns:
            if role not in places:
                free = (place for place in range(len(header)) if place not in places.values())
                take(role, [place for place in free if re.fullmatch(pattern, plain(header[place]))])
    return places


def _rows(path: Path, lines: Iterable[str], first: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with its line number and at least `width` cells."""
    reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), first
    try:
        for row in reader:
            if len(row) != width:
                if any(map(str.strip, row[width:])):
                    raise csv.Error(f"more cells than columns. Quote any value that holds {separator!r}")
                row += [""] * width
            if any(map(str.strip, row)):
                yield number, row
            number = first + reader.line_num
            if number > first + MOST_ROWS:
                raise csv.Error(f"more than the limit of {MOST_ROWS:,} rows. Export a shorter time")
    except csv.Error as error:
        raise UsageError(f"{path}, line {number}: {error}.") from error
