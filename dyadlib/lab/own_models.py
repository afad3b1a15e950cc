"""The reader's own models, from a table."""

import datetime
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dateutil import parser

from dyadlib.lab.parameters import blaming
from dyadlib.lab.records import Record, existing_file, read_records

MOST_ROWS = 30  # more labels do not fit on the chart

_COLUMNS = {
    "model": ("model", "name", "model_name"),
    "gflops": ("gflops", "gflop"),
    "glue": ("glue", "glue_score", "glue_test", "score"),
    "date": ("date", "released", "release_date"),
}
_NUMBERS = {
    "gflops": (1e-4, 1e6, "gflops?", "billions of FLOPs for 128 tokens, from 0.0001 to 1,000,000"),
    "glue": (1.0, 100.0, "%", "a score from 1 to 100, such as 79.6 and not 0.796"),
}
_YEARS = range(2010, 2036)  # the trend is fitted on 2010 to 2021
_PART = re.compile(r"(?!20\d\d$)\d{1,6}(\.\d+)? ?%?")  # of a number, and not a year
_NO_DATE = ("", "-", "na", "n/a", "#n/a", "nan", "nat", "none", "null")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


class Row(NamedTuple):
    name: str
    gflops: float
    glue: float
    date: datetime.date | None = None


def read_rows(path: str | Path | None) -> list[Row]:
    """Rows with a model, its GFLOPs, its GLUE score and perhaps a date. No file gives no rows."""
    with blaming("own_models"):
        return [] if path is None else _rows(existing_file(path, "it"))


def _rows(file: Path) -> list[Row]:
    records = list(read_records(file, _COLUMNS, ["model", *_NUMBERS]))
    if len(records) > MOST_ROWS:
        raise ValueError(f"{file} has {len(records):,} rows, and the chart takes 1 to {MOST_ROWS}")
    _check_numbers_whole(records)
    mark = _decimal_mark([record.cells[field] for record in records for field in _NUMBERS])
    rows: dict[str, Row] = {}
    for record in records:
        cells = {field: " ".join(cell.split()) for field, cell in record.cells.items()}
        # A workbook stores points, and where commas separate cells a point is no thousands mark.
        has_points = record.separator in (None, ",")
        try:
            name = _name(cells["model"], rows)
            gflops, glue = (_number(field, cells[field], mark, has_points) for field in _NUMBERS)
            rows[name] = Row(name, gflops, glue, _date(cells.get("date", "")))
        except ValueError as error:
            raise ValueError(f"{record.place}: {error}") from None
    return list(rows.values())


def _check_numbers_whole(records: list[Record]) -> None:
    """An unquoted 14,2 or 1,050 fills two cells, and pushes a number into the column after."""
    split, has_numbers_after = [], False
    for record in records:
        after = {field: record.runs_into.get(field, "") for field in _NUMBERS}
        if record.separator == "," and all(map(_PART.fullmatch, after.values())):
            whole = [field for field in _NUMBERS if record.cells[field].isdecimal()]
            split += [(record, field) for field in whole]
            has_numbers_after |= not whole  # so that column is one of numbers, such as sizes
    for record, field in split:
        if not has_numbers_after or re.match(r"0\d", record.runs_into[field]):
            raise record.split_error(record.cells[field], record.runs_into[field])


def _name(name: str, earlier: Iterable[str]) -> str:
    if name.lower().rstrip(":") in _SUMMARIES:
        raise ValueError(f"{name!r} sums up other rows, and is no model: remove the row")
    if name in earlier:
        raise ValueError(f"{name!r:.60} comes twice: give each row a name of its own")
    return name


def _readings(cell: str, unit: str) -> dict[str, float]:
    """The cell's value under each decimal mark that can be read into it."""
    digits = re.sub(rf"(?i) ?{unit}$", "", cell.removeprefix("'"))
    readings = {}
    for mark, groups in ((".", "[ '\u2019,]"), (",", "[ '\u2019.]")):
        whole = rf"([1-9]\d{{0,2}}({groups}\d{{3}})+|\d*)"
        if re.fullmatch(rf"\+?(?=[{mark}]?\d){whole}([{mark}]\d*)?([eE][+-]?\d+)?", digits):
            readings[mark] = float(re.sub(groups, "", digits).replace(",", "."))
    return readings


def _decimal_mark(cells: list[str]) -> str | None:
    """The mark on which the file's unambiguous numbers agree."""
    readings = [_readings(cell, "(gflops?|%)") for cell in cells]
    shown = {mark for each in readings if len(each) == 1 for mark in each}
    return shown.pop() if len(shown) == 1 else None


def _number(field: str, cell: str, mark: str | None, has_points: bool) -> float:
    least, most, unit, meaning = _NUMBERS[field]
    readings = _readings(cell, unit)
    mark = "." if has_points and "," not in cell else mark
    if mark in readings:
        readings = {mark: readings[mark]}
    values = sorted({value for value in readings.values() if least <= value <= most})
    if not values:
        raise ValueError(f"{field} must be {meaning}; it is {cell!r:.40}")
    if len(values) > 1:
        raise ValueError(
            f"{field} {cell!r} may be {values[0]:g} or {values[1]:g}: "
            "write it with no thousands mark, and with other than three decimals"
        )
    return values[0]


def _date(cell: str) -> datetime.date | None:
    if cell.lower() in _NO_DATE:
        return None
    days = set()
    if len(cell) < 60:
        text = cell.removeprefix("'")
        orders = (False,) if re.match(r"\d{4}", text) else (False, True)
        with suppress(ValueError, OverflowError):
            # A part that the cell lacks comes from the default, and so differs between the two.
            days = {
                parser.parse(text, default=default, dayfirst=order, ignoretz=True).date()
                for default in (datetime.datetime(2012, 1, 1), datetime.datetime(2016, 3, 3))
                for order in orders
            }
    if len(days) != 1:
        raise ValueError(f"cannot tell which day {cell!r:.40} is: write it as in 2020-03-23")
    if (day := days.pop()).year not in _YEARS:
        raise ValueError(f"the date {day} is not in {_YEARS[0]} to {_YEARS[-1]}")
    return day
