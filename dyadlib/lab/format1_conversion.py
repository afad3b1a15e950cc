"""Format 1 of converting a trained model, as the rows that 08_convert_pretrained stores."""

from collections.abc import Iterator
from typing import Any

from dyadlib.lab.format1 import Row, measurements
from dyadlib.lab.item_scores import mean_of_items


def rows(result: dict[str, Any]) -> Iterator[Row]:
    settings, numbers = result["settings"], dict(result["numbers"])
    if result["study"] == "conversion_costs":
        for arm, cost in numbers["models"].items():
            times = cost["milliseconds"]
            rounds = list(range(len(times)))
            yield {"metric": "milliseconds", "arm": arm, "round": rounds, "value": times}
            yield from measurements(cost, "milliseconds", arm=arm)
        return
    settings["arm"] = settings.pop("stage")
    if settings["task"] == "classifier":
        yield {"metric": "accuracy", **mean_of_items([numbers.pop("items")])}
        yield {"metric": "majority label", "value": 100 * numbers.pop("majority")}
    else:
        yield {"metric": "loss", **mean_of_items([numbers.pop("items")], scale=1)}
        yield {"metric": "pairs right", **mean_of_items([list(map(int, numbers.pop("pairs")))])}
    if losses := numbers.pop("losses", None):
        steps = list(range(1, len(losses) + 1))
        yield {"metric": "distillation curve", "step": steps, "value": losses}
    if "sample" in numbers:
        numbers["continuation"] = numbers.pop("sample")
    yield from measurements(numbers)
