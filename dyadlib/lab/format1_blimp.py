"""Format 1 of the study "blimp", as the rows that docs/formats.md lists."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from dyadlib.lab.format1 import Row, measurements
from dyadlib.lab.pair_rows import Verdicts, accuracy_rows


def rows(result: dict[str, Any]) -> Iterator[Row]:
    settings, numbers = result["settings"], dict(result["numbers"])
    settings |= {"task": settings.pop("benchmark"), "split": "all"}
    if settings.pop("architecture"):
        settings["model"] = settings["model"].removesuffix(f" {settings['arm']}")
    verdicts = []
    for name, entry in numbers.pop("paradigms").items():
        packed = np.frombuffer(base64.b64decode(entry["right"]), np.uint8)
        right = np.unpackbits(packed, count=entry["scored"])
        verdicts.append(Verdicts(name, entry["phenomenon"], entry["size"], right, entry["ties"]))
    yield from accuracy_rows(settings["task"], verdicts)
    if "train_tokens" in numbers:
        numbers["corpus tokens"] = numbers.pop("train_tokens")
    yield from measurements(numbers)
