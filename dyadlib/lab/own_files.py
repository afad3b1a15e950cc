"""The reader's own text, or labelled rows."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dyadlib.lab.records import SURROGATE, field_of, read_records, suffix_of
from dyadlib.lab.user_text import read_text

# Column names, reduced to lower-case letters and digits.
_FIELDS = {
    **dict.fromkeys(("text", "sentence", "text1", "sentence1", "premise"), "text"),
    **dict.fromkeys(("textpair", "text2", "sentence2", "hypothesis"), "pair"),
    **dict.fromkeys(("label", "labels"), "label"),
}
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


class Row(NamedTuple):
    text: str
    pair: str | None
    label: int


def read_prose(path: str | Path) -> str:
    """A text file as it is, or the text column of a table with a blank line between rows."""
    return prose_of(*_open(path))


def prose_of(file: Path, text: str) -> str:
    if suffix_of(file) not in TABLES:
        return text.strip()
    # Datasets of running text keep their blank lines as empty rows.
    rows = _rows(file, text, ("text",), may_be_empty=True)
    if not (texts := [row["text"] for _, row in rows if "text" in row]):
        raise ValueError(f"{file}: the text is empty in every row")
    return "\n\n".join(texts)


def read_labelled(path: str | Path, classes: Mapping[int, str]) -> list[Row]:
    """Rows whose labels are the names of the model's `classes`, in any case, or their numbers."""
    file, text = _open(path)
    rows = _rows(file, text, ("text", "label"))
    labels = {row["label"]: line for line, row in reversed(rows)}
    names = {name.strip().casefold(): number for number, name in classes.items()}
    by_name = {label: names[label.casefold()] for label in labels if label.casefold() in names}
    by_number = {label: int(_number(label)) for label in labels if _number(label) in classes}
    # Names go first, and for the whole file: a model's classes may be called "1" to "5".
    known = max(by_name, by_number, key=len)
    if unknown := [(line, label) for label, line in labels.items() if label not in known]:
        line, label = min(unknown)
        choices = ", ".join(f"{number} ({name})" for number, name in list(classes.items())[:20])
        raise ValueError(
            f"{file}, line {line}: cannot tell which class {label!r:.60} is. Label every row by "
            f"name, or every row by number; the model has {choices}"
        )
    has_pair = {"pair" in row: line for line, row in reversed(rows)}
    if len(has_pair) == 2:
        raise ValueError(f"{file}, line {has_pair[False]}: the second text is missing or empty")
    return [Row(row["text"], row.get("pair"), known[row["label"]]) for _, row in rows]


def _number(label: str) -> float:
    try:
        return float(label)
    except ValueError:
        return math.nan


def _open(path: str | Path) -> tuple[Path, str]:
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"data must name a file, and {file} is none")
    text = read_text(file)
    if not text.strip():
        raise ValueError(f"{file} is empty")
    return file, text


def _rows(
    file: Path, text: str, needed: tuple[str, ...], may_be_empty: bool = False
) -> list[tuple[int, dict[str, str]]]:
    records = read_records(file, text, _FIELDS, needed)
    rows = [
        (line, _row(f"{file}, line {line}", items, needed, may_be_empty)) for line, items in records
    ]
    if not rows:
        raise ValueError(f"{file} has a header but no rows")
    return rows


def _row(
    place: str, items: Iterable[tuple[str, Any]], needed: tuple[str, ...], may_be_empty: bool
) -> dict[str, str]:
    values: dict[str, Any] = {}
    for column, value in items:
        if field := field_of(column, _FIELDS):
            if field in values:
                raise ValueError(f"{place}: two columns give the {field}; remove {column!r}")
            if not isinstance(value, str | int | float | None) or SURROGATE.search(str(value)):
                raise ValueError(f"{place}: {column} is {value!a:.60}, not whole text or a number")
            values[field] = "" if value is None else str(value).strip()
    for field in needed:
        if field not in values or not (values[field] or may_be_empty):
            raise ValueError(f"{place}: the {field} is missing or empty")
    return {field: value for field, value in values.items() if value}
