"""Format 1 of the studies "profiling" and "gpu", as the rows that docs/formats.md lists."""

from collections.abc import Iterator
from typing import Any

from dyadlib.lab.format1 import Row, measurements
from dyadlib.lab.speedups import timing_rows
from dyadlib.lab.timing import Timing

_COUNTS = {"flops": "FLOPs a token"}


def rows(result: dict[str, Any]) -> Iterator[Row]:
    settings, numbers = result["settings"], result["numbers"]
    if result["version"] != 1:
        raise ValueError(f"format 1 of this study had no version {result['version']}")
    settings["swept_tokens"] = settings.pop("tokens")  # a row's `tokens` is a number
    if result["study"] == "profiling":
        yield from _experiment(settings["experiment"], numbers["rows"])
        yield from measurements(numbers, "rows")
        return
    settings["checks"] = str(settings["checks"])
    for kind in ("check", "step"):
        for each in numbers[f"{kind}s"]:
            outcome = {"outcome": each["outcome"], "cause": each["cause"]}
            yield {"metric": kind, "part": each["name"], **outcome}
    for each in numbers["trials"]:
        yield {"metric": "trial", "text": each["job"], "cause": each["objection"] or ""}
    yield from _experiment("blocks", numbers["blocks"], dtype=numbers["half"])
    for each in numbers["experiments"]:
        backends = ", ".join(each["backends"])
        yield from _experiment(each["experiment"], each["rows"], backends=backends)
    yield from measurements(numbers, "checks", "steps", "trials", "blocks", "experiments")


def _experiment(task: str, old_rows: list[Row], **shared: Any) -> Iterator[Row]:
    runs: dict[tuple[Any, ...], dict[str, dict[str, Timing]]] = {}
    for old in old_rows:
        arm, about = old["arm"].replace("low rank", "low-rank"), shared.copy()
        about["task"] = f"{old['varied']} sweep" if "varied" in old else task
        about |= {name: old[name] for name in ("model", "width", "tokens") if name in old}
        if task == "precisions":
            arm, about["dtype"] = arm.split(", ")
        if "phase" in old:
            taken = Timing(old["median"], old["low"], old["high"], old["samples"])
            runs.setdefault(tuple(about.items()), {}).setdefault(arm, {})[old["phase"]] = taken
        for name in ("weights", "flops", "parameters", "checkpoint_bytes", "peak_bytes"):
            if name in old and old.get("phase") != "training":  # both phases held the counts
                metric = _COUNTS.get(name, name.replace("_", " "))
                yield {**about, "arm": arm, "metric": metric, "value": old[name]}
    for labels, timings in runs.items():
        yield from timing_rows(timings, **dict(labels))
