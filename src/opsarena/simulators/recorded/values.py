"""Times, numbers, flags and names from the text of a sheet's cells. An empty cell gives a missing value."""

import re
import unicodedata
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from opsarena.errors import UsageError
from opsarena.simulators.recorded.sheet import Sheet

BLANKS = ("", "-", "na", "n/a", "#n/a", "nan", "nat", "null", "none")
FLAGS = {
    **dict.fromkeys(["yes", "y", "true", "1", "x", "critical", "high"], True),
    **dict.fromkeys(["no", "n", "false", "0", "normal", "medium", "low", *BLANKS], False),
}
EARLIEST, LATEST = pd.Timestamp("1980", tz="UTC"), pd.Timestamp("2200", tz="UTC")

_DAY_AND_MONTH = r"^(\d\d?)([/.-])(\d\d?)[/.-]\d\d"
_WHOLE_DATE = r"\d{8}|\d+[/.-]\d+[/.-]\d+|\d+\W+[A-Za-z]{3,}\W+\d\d|[A-Za-z]{3,}\W+\d+\w*\W+\d\d"
_OFFSET = r"(?i):\d\d.*?(?:Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)$"


def blank(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(BLANKS)


def name_key(name: str) -> str:
    return _tidy(name).casefold()


def spelt_alike(names: pd.Series) -> pd.Series:
    """Names that differ only in case, spacing or how accents are encoded are one, spelt as it first is."""
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(name_key(name), _tidy(name)) for name in names.dropna().unique()}
    return names.map(spellings).astype("str")


def _tidy(name: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", unicodedata.normalize("NFC", name)).strip()


def numbers(sheet: Sheet, role: str) -> pd.Series:
    """A percent or currency sign is dropped, and a comma is a decimal point."""
    cells = sheet.cells[role]
    values = pd.to_numeric(cells.str.strip("%$€£ \xa0").str.replace(",", "."), errors="coerce").astype(float)
    sheet.require(np.isfinite(values) | blank(cells), role, "is not a number.")
    sheet.require(~(values < 0), role, "is negative.")
    return values


def flags(sheet: Sheet, role: str) -> pd.Series:
    values = sheet.cells[role].str.lower().map(FLAGS)
    sheet.require(values.notna(), role, "is neither yes nor no.")
    return values.astype(bool)


def times(sheet: Sheet, roles: list[str], zone: str, day_first: bool | None) -> pd.DataFrame:
    """Those of `roles` that the sheet has, in UTC. A time that gives no offset is in `zone`."""
    cells = sheet.cells[[role for role in roles if role in sheet.headers]]
    distinct = pd.Series(pd.concat([cells[role] for role in cells]).unique(), dtype="str")
    distinct = distinct[~blank(distinct)]
    parsed = _instants(distinct, zone, _day_comes_first(sheet, cells, distinct, day_first)).set_axis(distinct)
    found = pd.DataFrame({role: parsed.reindex(cells[role]).set_axis(cells.index) for role in cells})
    for role in cells:
        sound = found[role].between(EARLIEST, LATEST) | blank(cells[role])
        sheet.require(sound, role, f"is not a date since {EARLIEST.year}, such as 2024-03-31 14:05+01:00.")
    return found


def _day_comes_first(sheet: Sheet, cells: pd.DataFrame, distinct: pd.Series, told: bool | None) -> bool:
    """A file shows its order by any date that can be read only one way. Dots always put the day first."""
    dates = distinct[distinct.str.contains(r"^\d\d?[/.-]\d\d?[/.-]\d\d")]
    first, mark, second = (part for _, part in dates.str.extract(_DAY_AND_MONTH).items())
    days, months = dates[(first.astype(int) > 12) | (mark == ".")], dates[second.astype(int) > 12]
    if dates.empty or days.empty != months.empty:
        return not days.empty
    if days.empty and told is not None:
        return told

    def quoted(among: pd.Series) -> str:
        return f"{among.iloc[0]!r} (line {(cells == among.iloc[0]).any(axis=1).idxmax()})"

    if days.empty:
        raise UsageError(
            f"{sheet.path}: {quoted(dates)} could have the day or the month first. Set env.day_first=true or false."
        )
    raise UsageError(f"{sheet.path}: {quoted(days)} has the day first, and {quoted(months)} the month. Use one order.")


def _instants(texts: pd.Series, zone: str, day_first: bool) -> pd.Series:
    counts = pd.to_numeric(texts.where(texts.str.fullmatch(r"\d{5}([.,]\d+)?|\d{9,}([.,]\d+)?")).str.replace(",", "."))
    serial = counts < 100_000  # a spreadsheet's days; anything larger is Unix time, in seconds or a thousandth of them
    seconds = (counts / 1000.0 ** np.floor(np.log10(counts / 1e8) / 3).clip(0)).mask(serial, (counts - 25569) * 86400)
    stamps = pd.to_datetime((seconds * 1000).round(), unit="ms", utc=True, errors="coerce").dt.as_unit("us")
    written = texts[counts.isna() & texts.str.contains(_WHOLE_DATE)]
    stamps = stamps.fillna(_written(written, day_first))
    local = serial | (counts.isna() & ~texts.str.contains(_OFFSET))
    summer = np.ones(len(texts), dtype=bool)  # of an hour that the clocks repeat, take the first
    zoned = stamps.dt.tz_localize(None).dt.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward")
    return stamps.mask(local, zoned.dt.tz_convert("UTC"))


def _written(texts: pd.Series, day_first: bool) -> pd.Series:
    """One format reads a column fifty times faster than `mixed`, which is left whatever does not fit."""
    stamps = pd.Series(pd.NaT, index=texts.index, dtype="datetime64[us, UTC]")
    for attempt in ("ISO8601", "guess", "mixed"):
        if (rest := texts[stamps.isna()]).empty:
            break
        rest = rest.str.replace(r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-", regex=True)
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):  # the caller names the row that is unread
            form = guess_datetime_format(rest.iloc[0], day_first) if attempt == "guess" else attempt
            read = pd.to_datetime(rest, format=form, dayfirst=day_first, utc=True, errors="coerce")
            stamps = stamps.fillna(read.dt.as_unit("us"))
    return stamps
