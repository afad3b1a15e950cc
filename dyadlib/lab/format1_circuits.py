"""Format 1 of the circuits, as the rows that docs/formats.md lists. `arm` is the version."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dyadlib.lab.circuit_curves import Curves
from dyadlib.lab.format1 import Row, measurements


def rows(result: dict[str, Any]) -> Iterator[Row]:
    settings, prompts = result["settings"], result["data"][0]
    settings |= {"arm": settings.pop("version"), "prompt_set": prompts["fingerprint"]}
    return _rows(dict(result["numbers"]), any(x["is_sample"] for x in result["data"]))


def _rows(numbers: dict[str, Any], is_sample: bool) -> Iterator[Row]:
    patched: dict[tuple[str, str], pd.DataFrame] = {}
    for unit in ("edges", "heads"):
        sweep = dict(numbers.pop(unit))
        counts = [int(count) for count in sweep.pop("counts")[0].split()]
        patched |= {(unit, x): pd.DataFrame(_matrix(sweep[x]), columns=counts) for x in sweep}
    clean, corrupted = _matrix(numbers.pop("metrics"))
    yield from Curves(clean, corrupted, patched, numbers.pop("chance"), is_sample).rows()
    heads = _matrix(numbers.pop("head_scores"))
    names = [f"a{layer}.{head}" for layer, head in np.ndindex(heads.shape)]
    yield {"metric": "head score", "component": names, "value": heads.ravel().tolist()}
    for source, target, score in map(str.split, numbers.pop("strongest_edges")):
        yield {"metric": "edge score", "source": source, "target": target, "value": float(score)}
    if "open_share" in numbers:
        yield {"metric": "open pairs", "value": 100 * numbers.pop("open_share")}
    yield from measurements(numbers)


def _matrix(lines: list[str]) -> np.ndarray:
    return np.array([line.split() for line in lines], dtype=float)
