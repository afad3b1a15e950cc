"""Stored results, one small JSON file for each job, and the tidy DataFrame that they make."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from dyadlib.lab import format1
from dyadlib.lab.data import DataSource
from dyadlib.lab.files import bundled, write_atomically

FORMAT = 2
COLUMNS = ["study", "model", "arm", "seed", "task", "metric", "value"]
MOST_BYTES = 2**26
Row = dict[str, Any]


class DamagedResult(ValueError):
    """A result file is truncated, or is not a result."""


@dataclass(frozen=True)
class Result:
    """The numbers of one job, with all that is needed to say where they came from."""

    key: str
    study: str
    job: str
    settings: dict[str, Any]  # become columns of every row
    data: tuple[DataSource, ...]
    builds_on: tuple[str, ...]
    hardware: dict[str, Any]
    libraries: dict[str, str]
    rows: list[Row]  # a row that holds lists stands for one row for each of their items

    @cached_property
    def records(self) -> list[Row]:
        origin = {
            "data": "; ".join(source.name for source in self.data),
            "sample": any(source.is_sample for source in self.data),
            "hardware": _describe(self.hardware),
            "job": self.job,
            "key": self.key,
        }
        shared = {"study": self.study, **self.settings, **origin}
        return [shared | single for row in self.rows for single in _exploded(row)]

    def write(self, path: Path) -> None:
        fields = {"format": FORMAT, **asdict(self)}
        rows = ",\n  ".join(json.dumps(row, allow_nan=False) for row in fields.pop("rows"))
        head = json.dumps(fields, indent=1, allow_nan=False).removesuffix("\n}")
        content = f'{head},\n "rows": [\n  {rows}\n ]\n}}\n'.encode()
        if len(content) > MOST_BYTES:
            raise ValueError(f"{self.job} returned over {MOST_BYTES:,} bytes: return fewer rows")
        write_atomically(path, content)


def load_results(folder: str | Path | None = None, study: str | None = None) -> pd.DataFrame:
    """Every result in a run's output folder, or in the recorded study, a measurement to a row.

    The first columns are study, model, arm, seed, task, metric and value. The others hold the
    jobs' settings and details, and `data`, `sample`, `hardware`, `job` and `key` say where a row
    came from. Naming a `study` leaves out the others, with their columns.
    """
    root = bundled("data") if folder is None else Path(folder).expanduser()
    root = root / "results" if (root / "results").is_dir() else root
    paths = sorted(path for path in root.glob("*/*.json") if path.parent.name[0] != ".")
    if not paths:
        raise FileNotFoundError(f"{root} holds no results: name the output folder of a run")
    studies = dict.fromkeys(path.parent.name for path in paths)
    if study is not None and study not in studies:
        raise FileNotFoundError(f"{root} holds no study {study!r}, but {', '.join(studies)}")
    frame = tidy(read_result(path) for path in paths if study in (None, path.parent.name))
    return frame.sort_values(["study", "model", "seed"], kind="stable", ignore_index=True)


def tidy(results: Iterable[Result]) -> pd.DataFrame:
    frame = pd.DataFrame([record for result in results for record in result.records])
    frame = frame.reindex(columns=list(dict.fromkeys([*COLUMNS, *frame.columns])))
    for name in ("model", "arm", "task"):
        frame[name] = ["" if pd.isna(text) else str(text) for text in frame[name].tolist()]
    return frame.astype({"seed": "Int64", "value": float})


def read_result(path: Path) -> Result:
    """Read a result file. One of a newer format raises ValueError, a broken one DamagedResult."""
    if path.stat().st_size > MOST_BYTES:
        raise DamagedResult(f"{path} is over {MOST_BYTES:,} bytes, which no result is")
    try:
        return _parsed(path.read_bytes())
    except _NewerFormat as error:
        raise ValueError(
            f"{path} has result format {error}, and this dyadlib reads up to {FORMAT}: "
            "upgrade dyadlib, or choose another output folder"
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedResult(f"{path} is damaged ({type(error).__name__}: {error})") from error


class _NewerFormat(Exception):
    pass


@lru_cache(maxsize=2048)
def _parsed(content: bytes) -> Result:
    fields = json.loads(content, parse_constant=_refuse_constant)
    if (stored_format := fields.pop("format")) > FORMAT:
        raise _NewerFormat(stored_format)
    if stored_format == 1:
        fields = format1.upgraded(fields)
    fields["data"] = tuple(DataSource(**source) for source in fields["data"])
    result = Result(**fields | {"builds_on": tuple(fields["builds_on"])})
    for record in result.records:
        float(record.get("value") or 0)
    return result


def plain(value: Any, where: str) -> Any:
    """Return `value` as JSON gives it back, so that fresh and reused results are equal."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item, where) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise FloatingPointError(f"{where} is {value}, so no result was stored")
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{where} is a {type(value).__name__}, which a result cannot hold")


def _exploded(row: Row) -> list[Row]:
    lists = {name: value for name, value in row.items() if isinstance(value, list)}
    if not lists:
        return [row]
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"the lists {', '.join(lists)} of one row differ in length")
    return [row | dict(zip(lists, x, strict=True)) for x in zip(*lists.values(), strict=True)]


def _describe(hardware: Mapping[str, Any]) -> str:
    cpu = f"{hardware['cpu']} ({hardware['instruction_set']}), threads: {hardware['threads']}"
    return ", ".join([*dict.fromkeys(hardware["gpus"]), cpu])


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")
