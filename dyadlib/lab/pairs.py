"""Minimal pairs, and reading them from JSON Lines, CSV, TSV or Zorro's text files."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from dyadlib.lab.records import (
    HEADER_SEARCH_LINES,
    SURROGATE,
    Record,
    field_of,
    find_header,
    json_records,
    table_rows,
)
from dyadlib.lab.user_text import read_text

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")

# Column names, reduced to lower-case letters, and the field of Pair that each fills.
_FIELDS = {
    "sentencegood": "good",
    "sentencebad": "bad",
    "uid": "paradigm",
    "linguisticsterm": "phenomenon",
}
# BLiMP's rows carry 13 terms; its paper and BabyLM report 12 phenomena, under these names.
_PHENOMENA = {"s-selection": "argument_structure", "filler_gap_dependency": "filler_gap"}
_NOT_DATA = re.compile(r"[._~]|(readme|licen[cs]e)\b", re.IGNORECASE)
_UNREMARKABLE = re.compile(r"\..*|(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.?!…。\uff1f\uff01][\"'”\u2019»)\s]*$")

Notify = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Pair:
    """An acceptable sentence and its unacceptable twin."""

    good: str
    bad: str
    paradigm: str
    phenomenon: str


def read_pairs(path: str | Path, notify: Notify = lambda message: None) -> list[Pair]:
    """The pairs of one file, or of the files directly inside a folder in order of name.

    `notify` is told of what was skipped, and of what may not have been read as it was meant.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"no such file or folder of pairs: {path}")
    files = _pair_files(path, notify) if path.is_dir() else [path]
    return [pair for file in files for pair in _read_file(file, notify)]


def pairs_from_rows(rows: Iterable[dict[str, Any]], name: str) -> list[Pair]:
    """Pairs from rows in BLiMP's columns, such as a dataset's."""
    return _to_pairs(enumerate((row.items() for row in rows), 1), f"{name}, row", name)


def phenomenon_name(term: str) -> str:
    return _PHENOMENA.get(term, term)


def by_paradigm(pairs: Iterable[Pair]) -> dict[str, list[Pair]]:
    paradigms: dict[str, list[Pair]] = {}
    for pair in pairs:
        paradigms.setdefault(pair.paradigm, []).append(pair)
    return paradigms


def first_per_paradigm(pairs: Sequence[Pair], count: int | None) -> list[Pair]:
    return [pair for group in by_paradigm(pairs).values() for pair in group[:count]]


def sample_per_paradigm(pairs: Sequence[Pair], count: int | None, seed: int) -> list[Pair]:
    """At most `count` random pairs of each paradigm, grouped by paradigm.

    A pair's text sets its rank. So a smaller sample lies inside a larger, and the sample of a
    filtered set mostly repeats that of the whole, whose sentences need scoring only once.
    """

    def rank(pair: Pair) -> bytes:
        return hashlib.sha256(ascii((seed, pair.good, pair.bad)).encode()).digest()

    groups = by_paradigm(pairs).values()
    return [pair for group in groups for pair in sorted(group, key=rank)[:count]]


def _stem_and_suffix(file: Path) -> tuple[str, str]:
    name = Path(file.stem) if file.suffix.lower() == ".gz" else file
    return name.stem, name.suffix.lower()


def _pair_files(folder: Path, notify: Notify) -> list[Path]:
    files: dict[str, Path] = {}
    entries = [entry for entry in sorted(folder.iterdir()) if not _NOT_DATA.match(entry.name)]
    for entry in entries:
        stem, suffix = _stem_and_suffix(entry)
        if suffix in SUFFIXES and not entry.is_dir():
            if stem in files:
                raise ValueError(
                    f"{folder} holds both {files[stem].name} and {entry.name}, which may be the "
                    "same pairs twice: remove or rename one"
                )
            files[stem] = entry
    if not files:
        inner = [entry.name for entry in entries if entry.is_dir()]
        hint = f"; name one of its folders, such as {inner[0]}" if inner else ""
        raise ValueError(f"{folder} holds no {', '.join(SUFFIXES)} file, gzipped or not{hint}")
    skipped = [
        repr(entry.name + "/" * entry.is_dir())
        for entry in sorted(set(folder.iterdir()) - set(files.values()))
        if not _UNREMARKABLE.fullmatch(entry.name)
    ]
    if skipped:
        more = f" and {len(skipped) - 10} more" if skipped[10:] else ""
        notify(
            f"skipped in {folder}: {', '.join(skipped[:10])}{more}. Only {', '.join(SUFFIXES)} "
            "files directly inside are read, and no README, licence or name that begins with _ or ~"
        )
    return list(files.values())


def _read_file(file: Path, notify: Notify) -> list[Pair]:
    """Tell the format by the content, since names mislead: BabyLM's .json is JSON Lines."""
    text = read_text(file)
    stem, suffix = _stem_and_suffix(file)
    if not text.strip():
        raise ValueError(f"{file} is empty")
    records: Iterable[Record]
    if header := find_header(text, lambda cells: {"good", "bad"} <= set(map(_field, cells))):
        records = _table_records(file, text, *header, notify)
    elif text.lstrip()[0] in "{[" or "json" in suffix:
        records = json_records(file, text, "sentence_good and sentence_bad")
    elif suffix == ".txt":
        records = _zorro_records(file, text, stem, notify)
    else:
        raise ValueError(
            f"{file} has no header with the columns sentence_good and sentence_bad in its first "
            f"{HEADER_SEARCH_LINES} lines; it begins {text.strip().splitlines()[0][:80]!r}"
        )
    pairs = _to_pairs(records, f"{file}, line", stem)
    if not pairs:
        raise ValueError(f"{file} holds no pairs")
    return pairs


def _field(column: str) -> str | None:
    return field_of(column, _FIELDS)


def _to_pairs(records: Iterable[Record], place: str, default_paradigm: str) -> list[Pair]:
    pairs = []
    fields: dict[str, str | None] = {}
    first_line: dict[bool, int] = {}  # of a row with a UID, and of a row without
    for line, items in records:
        row: dict[str, Any] = {}
        for column, value in items:
            if column not in fields:
                fields[column] = _field(column)
            if field := fields[column]:
                if field in row:
                    raise ValueError(f"{place} {line}: the column {column!r} appears twice")
                if isinstance(value, str) and (half := SURROGATE.search(value)):
                    raise ValueError(
                        f"{place} {line}: {column} holds {half[0]!a}, which is half of a "
                        "character, such as an emoji cut in two: complete or remove it"
                    )
                row[field] = value
        for field in ("good", "bad"):
            value = row.get(field)
            if value is not None and not isinstance(value, str):
                raise ValueError(f"{place} {line}: sentence_{field} is {value!r}, not text")
            if value is None or not value.strip():
                raise ValueError(f"{place} {line}: sentence_{field} is missing or empty")
        uid, term = (
            "" if row.get(field) is None else str(row[field]).strip()
            for field in ("paradigm", "phenomenon")
        )
        first_line.setdefault(bool(uid), line)
        if len(first_line) == 2:  # merged cells, say: a guess would change the mean
            raise ValueError(
                f"{place} {first_line[False]}: UID is empty, but other rows have one; "
                "fill it in on every row"
            )
        paradigm = uid or default_paradigm
        phenomenon = phenomenon_name(term) or paradigm
        pairs.append(Pair(row["good"].strip(), row["bad"].strip(), paradigm, phenomenon))
    return pairs


def _table_records(
    file: Path, text: str, above: int, separator: str, notify: Notify
) -> Iterator[Record]:
    rows = table_rows(file, text, above, separator)
    header = rows[0][1]
    lines = text.split("\n")
    sentences = [index for index, column in enumerate(header) if _field(column) in ("good", "bad")]
    spaced = f"{separator} " in lines[above]
    split = []
    for line, cells in rows[1:]:
        # A row that leaves out its last columns has room for the halves of a split cell.
        if separator in ",;" and _looks_split(lines[line - 1], cells, sentences, separator, spaced):
            split.append((line, cells))
        yield line, zip(header, cells, strict=False)
    if split:
        line, cells = split[0]
        read = " and ".join(f"{cells[index]!r:.80}" for index in sentences)
        notify(
            f"{file}: {len(split)} row(s) look split at an unquoted {separator!r}. Line {line} is "
            f"read as {read}; put a cell that contains {separator!r} in double quotes"
        )


def _looks_split(
    typed: str, cells: list[str], sentences: list[int], separator: str, spaced: bool
) -> bool:
    """Whether an unquoted cell, up to the last sentence, seems to run on into the next."""
    if len(cells) <= len(sentences):
        return False
    for index, (cell, following) in enumerate(pairwise(cells[: sentences[-1] + 2])):
        if not cell or not following or _SENTENCE_END.search(cell):
            continue
        before_space = f"{cell}{separator} {following}" in typed
        if before_space and not spaced:
            return True
        unquoted = before_space or f"{cell}{separator}{following}" in typed
        if unquoted and index in sentences and _SENTENCE_END.search(following):
            return True
    return False


def _zorro_records(file: Path, text: str, stem: str, notify: Notify) -> Iterator[Record]:
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    # Nothing in plain text says which twin comes first, so accept only what looks like Zorro.
    for number, line in lines:
        if "\t" in line or not re.search(r"\s[.?!]$", line):
            raise ValueError(
                f"{file}, line {number}: {line[:80]!r} is not in Zorro's form (one sentence a "
                "line, a space before its final punctuation, the bad one first); for your own "
                "pairs, use a table with the header sentence_good,sentence_bad"
            )
    if len(lines) % 2:
        raise ValueError(f"{file} has {len(lines)} sentences, so one of them lacks its twin")
    notify(
        "a .txt file with no header is read as Zorro's, with the BAD sentence of each pair first. "
        "If yours has the good one first, the result is inverted: use a table with the header "
        "sentence_good,sentence_bad"
    )
    phenomenon = stem.rsplit("-", 1)[0]
    for (number, bad), (_, good) in zip(lines[::2], lines[1::2], strict=True):
        row = {"sentence_good": good, "sentence_bad": bad, "linguistics_term": phenomenon}
        yield number, row.items()
