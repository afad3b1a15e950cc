"""Format 1 of sparse attention, as rows. The arms are original, control and sparse.

docs/formats.md lists the rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dyadlib.lab.format1 import Row, measurements
from dyadlib.lab.item_scores import mean_of_items


def rows(result: dict[str, Any]) -> Iterator[Row]:
    read = {"sparse_control": _control, "sparse_training": _training, "sparse_scores": _scores}
    return read[result["study"]](dict(result["numbers"]))


def _control(numbers: dict[str, Any]) -> Iterator[Row]:
    losses, checked = numbers.pop("train_loss"), numbers.pop("checked_steps")
    steps = list(range(1, len(losses) + 1))
    yield {"metric": "training loss", "arm": "control", "step": steps, "value": losses}
    yield {"metric": "check", "arm": "control", "step": checked, "value": numbers["checked_losses"]}
    yield from measurements(numbers, "checked_losses", arm="control")


def _training(numbers: dict[str, Any]) -> Iterator[Row]:
    yield from _control(dict(numbers.pop("control")))
    curves, settled = dict(numbers.pop("curves")), dict(numbers.pop("settled"))
    curves["value"] = [100 * share for share in curves.pop("share")]
    steps = list(range(1, len(curves["value"]) + 1))
    yield {"metric": "training open pairs", "arm": "sparse", "step": steps, **curves}
    numbers |= {"validation loss": settled.pop("loss"), "open pairs": 100 * settled.pop("share")}
    yield from measurements(numbers | {"settled": settled}, arm="sparse")


def _scores(numbers: dict[str, Any]) -> Iterator[Row]:
    for arm in ("original", "control", "sparse"):
        own = numbers[arm]
        yield {"metric": "held-out loss", "arm": arm, **mean_of_items([own["losses"]], scale=1)}
        yield {"metric": "open pairs", "arm": arm, "value": 100 * own["share"]}
        yield {"metric": "continuation", "arm": arm, "text": numbers["prompt"] + own["sample"]}
    swept = [({"arm": "control", "least_weight": x["threshold"]}, x) for x in numbers["thresholds"]]
    swept += [({"arm": "sparse", "bias_shift": x["shift"]}, x) for x in numbers["shifts"]]
    for how, own in swept:
        loss = mean_of_items([own["losses"]], scale=1)
        yield {"metric": "swept loss", "open_pairs": 100 * own["share"], **how, **loss}
    for (layer, head), share in np.ndenumerate(numbers["head_shares"]):
        where: Row = {"arm": "sparse", "component": f"a{layer}.{head}"}
        yield {"metric": "head open pairs", "value": 100 * float(share), **where}
    yield {"metric": "token", "text": numbers["tokens"]}
    queries, keys = np.indices([len(numbers["tokens"])] * 2).reshape(2, -1).tolist()
    for head in numbers["maps"]:
        where = {"component": f"a{head['head']}", "query_token": queries, "key_token": keys}
        for arm in ("original", "sparse"):
            weights = np.ravel(head[arm]).tolist()
            yield {"metric": "attention weight", "arm": arm, "value": weights, **where}
