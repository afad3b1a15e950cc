"""Format 1 of the Open LLM tasks, as the rows that 07_open_llm stores."""

import base64
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from dyadlib.lab.format1 import Row, measurements
from dyadlib.lab.open_llm_scores import accuracy_rows


def rows(result: dict[str, Any]) -> Iterator[Row]:
    settings, numbers = result["settings"], result["numbers"]
    label, settings["model"] = settings["model"], settings.pop("architecture")
    settings["arm"] = label.removeprefix(f"{settings['model']} ")
    settings["scored"], settings["sample_fingerprint"] = map(settings.pop, ("items", "sample"))
    scores = np.frombuffer(zlib.decompress(base64.b64decode(numbers["scores"])), "<f4")
    parts = numbers["parts"]
    yield from accuracy_rows(scores.tolist(), parts.values())
    yield {"metric": "items of a part", "part": list(parts), "value": list(parts.values())}
    yield {"metric": "chance", "value": 100 * numbers["chance"]}
    yield {"metric": "chance on all items", "value": 100 * numbers["chance_of_all"]}
    yield from measurements(numbers, "scores", "parts", "chance", "chance_of_all")
