"""The rows of a user's JSON Lines, CSV or TSV file, with the line on which each begins."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

HEADER_SEARCH_LINES = 50
SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, which a JSON escape can spell

_ONE_COLUMN = "\0"  # as a separator: no text holds it, so commas and tabs stay in the cell

Record = tuple[int, Iterable[tuple[str, Any]]]  # a line number, and (column, value) items


def field_of(column: str, fields: Mapping[str, str]) -> str | None:
    """Look a column's name up by its lower-case letters and digits."""
    return fields.get(re.sub(r"[\W_]", "", column.lower()))


def read_records(
    file: Path, text: str, fields: Mapping[str, str], needed: Sequence[str]
) -> Iterable[Record]:
    """The rows of JSON, or of a table whose header gives every needed field."""
    expected = " and ".join(needed) if len(needed) < 3 else ", ".join(needed)
    if "json" in suffix_of(file) or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_records(file, text, expected)
    header = find_header(text, lambda cells: set(needed) <= {field_of(x, fields) for x in cells})
    if not header:
        raise ValueError(
            f"{file} has no header with the columns {expected} in its first "
            f"{HEADER_SEARCH_LINES} lines; it begins {text.strip().splitlines()[0][:80]!r}"
        )
    (_, columns), *rows = table_rows(file, text, *header)
    return ((line, zip(columns, row, strict=False)) for line, row in rows)


def suffix_of(file: Path) -> str:
    """In lower case, and from before any ".gz"."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def json_records(file: Path, text: str, expected: str) -> Iterator[Record]:
    """Objects one after another, on one line each or not, or an array of them."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)  # keeps repeated keys, to report them
    next_value = re.compile(r"[^\s,]")
    line, counted, position = 1, 0, 0
    while match := next_value.search(text, position):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{file}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
            ) from None
        except RecursionError:
            raise ValueError(f"{file}, line {line}: the JSON is nested too deeply") from None
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, tuple):
                raise ValueError(
                    f"{file}, line {line}: expected an object with {expected}, found {item!r:.60}"
                )
            yield line, item


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """The number of lines above a table's header, and its separator."""
    lines = text.split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES]
    for above, line in enumerate(lines):
        # Names ignore punctuation, so pandas' ",text" would also pass for a single column.
        if fitting := [each for each in f"{_ONE_COLUMN}\t,;|" if is_header(line.split(each))]:
            return above, max(fitting, key=line.count)
    return None


def table_rows(file: Path, text: str, above: int, separator: str) -> list[tuple[int, list[str]]]:
    """The header, and then the rows that are not empty."""
    body = text.split("\n", above)[-1]
    try:
        first, *rows = _cells(file, body, above, separator, quoted=True)
    except ValueError:
        if separator not in ("\t", _ONE_COLUMN):
            raise
        # Spreadsheets quote TSV cells as in CSV; scripts join them with tabs, quotes and all.
        first, *rows = _cells(file, body, above, separator, quoted=False)
    header = first[1]
    width = max(index for index, column in enumerate(header) if column.strip()) + 1
    for line, cells in rows:
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{file}, line {line}: {len(cells)} cells under a header of {width}; "
                f"put a sentence that contains {separator!r} in double quotes"
            )
    return [first, *(row for row in rows if row[1] != header)]  # joined files repeat the header


def _cells(
    file: Path, body: str, above: int, separator: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))  # a cell may hold a whole book
    reader = csv.reader(
        io.StringIO(body),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = above + 1
    try:
        for cells in reader:
            if separator == "\t" and any("\t" in cell for cell in cells):
                raise csv.Error("a quotation runs over a tab")
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{file}, line {line}: {error}; put the whole cell in double quotes, "
            "and double each quote inside it"
        ) from None
