"""Stored results: one small JSON file each, computed once and never left half written."""

import json
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

from dyadlib.lab import machine
from dyadlib.lab.data import DataSource, fingerprint
from dyadlib.lab.files import bundled, locked, write_atomically

FORMAT = 1


class DamagedResult(ValueError):
    """A result file is truncated, or is not a result."""


@dataclass(frozen=True)
class Result:
    """The numbers of one job, with all that is needed to say where they came from."""

    key: str
    study: str
    version: int
    settings: dict[str, Any]
    seed: int | None
    data: tuple[DataSource, ...]
    builds_on: tuple[str, ...]
    hardware: dict[str, Any]
    libraries: dict[str, str]
    numbers: dict[str, Any]


def read_result(path: Path) -> Result:
    """Read a result file. One of a newer format raises ValueError, a broken one DamagedResult."""
    try:
        fields = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        stored_format = fields.pop("format")
        if stored_format <= FORMAT:
            fields["data"] = tuple(DataSource(**source) for source in fields["data"])
            fields["builds_on"] = tuple(fields["builds_on"])
            return Result(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedResult(f"{path} is damaged ({type(error).__name__}: {error})") from error
    raise ValueError(
        f"{path} has result format {stored_format}, and this dyadlib reads up to {FORMAT}: "
        "upgrade dyadlib, or choose another output folder"
    )


def recorded(study: str) -> list[Result]:
    """The study's results that ship with the project, in data/results."""
    return [
        read_result(path) for path in sorted((bundled("data") / "results" / study).glob("*.json"))
    ]


class ResultStore:
    """The results in one folder, as <study>/<key>.json."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)

    def get_or_run(
        self,
        study: str,
        version: int,
        settings: Any,
        seed: int | None,
        data: Sequence[DataSource],
        compute: Callable[[str], Mapping[str, Any]],
        builds_on: Sequence[Result | str] = (),
        timed: bool = False,
        reuse_if: Callable[[Result], bool] = lambda result: True,
    ) -> Result:
        """Return the stored result of a job, or store and return that of `compute(key)`.

        `settings` is a dict or a dataclass. Raise `version` when the study's code changes its
        meaning. A `timed` result is reused only on the same hardware. `reuse_if` lets a job
        run again when something that goes with its result, such as its weights, is gone.
        """
        if not re.fullmatch(r"\w[\w.-]*", study):
            raise ValueError(f"a study's name must be a plain file name, not {study!r}")
        settings = _plain(settings, f"{study} settings")
        parents = tuple(parent if isinstance(parent, str) else parent.key for parent in builds_on)
        hardware = machine.hardware()
        contents = [source.fingerprint for source in data]
        key = fingerprint(
            [study, version, settings, seed, contents, parents, hardware if timed else None]
        )
        path = self.folder / study / f"{key}.json"

        with locked(self.folder / ".locks" / f"{study}-{key}.lock", f"{study}/{key}"):
            stored = _read_if_sound(path, key)
            if stored is not None and reuse_if(stored):
                return stored
            numbers = _plain(compute(key), f"{study} numbers")
            result = Result(
                key=key,
                study=study,
                version=version,
                settings=settings,
                seed=seed,
                data=tuple(data),
                builds_on=parents,
                hardware=hardware,
                libraries=machine.versions(),
                numbers=numbers,
            )
            fields = {"format": FORMAT, **_plain(result, study)}
            write_atomically(path, (json.dumps(fields, indent=1) + "\n").encode())
            return result


def _read_if_sound(path: Path, key: str) -> Result | None:
    if not path.exists():
        return None
    try:
        result = read_result(path)
        if result.key != key:
            raise DamagedResult(f"{path} holds the result of another job")
    except DamagedResult as error:
        kept = path.replace(path.with_suffix(".damaged"))
        warnings.warn(f"{error}: kept as {kept.name}, and computed again", stacklevel=3)
        return None
    return result


def _plain(value: Any, where: str) -> Any:
    """Return `value` as JSON gives it back, so that fresh and reused results are equal."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item, f"{where}[{name!r}]") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise FloatingPointError(f"{where} is {value}, so no result was stored")
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{where} is a {type(value).__name__}, which a result cannot hold")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")
