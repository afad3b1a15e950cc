"""A model's verdicts on a benchmark of minimal pairs, as the rows of a result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dyadlib.lab.item_scores import mean_of_items, unpacked
from dyadlib.lab.pair_sets import FILTERED, MEAN_17, SUPPLEMENT, PairSet
from dyadlib.lab.pairs import by_paradigm


class Verdicts(NamedTuple):
    """On the pairs of one paradigm that were scored."""

    paradigm: str
    phenomenon: str
    size: int  # of the whole paradigm, of which these pairs may be a sample
    right: np.ndarray
    ties: int


def benchmark_rows(
    benchmarks: Sequence[PairSet], score: Callable[[list[str]], np.ndarray]
) -> list[dict[str, Any]]:
    """Each benchmark's `accuracy_rows`, and the mean of 17 if its parts are among them."""
    twins = (text for one in benchmarks for pair in one.pairs for text in (pair.good, pair.bad))
    sentences = list(dict.fromkeys(twins))  # the filtered set repeats BLiMP's
    scores = dict(zip(sentences, score(sentences).tolist(), strict=True))
    rows = {one.name: accuracy_rows(one.name, verdicts_on(one, scores)) for one in benchmarks}
    rows[MEAN_17] = mean_17_rows(rows.get(FILTERED, []), rows.get(SUPPLEMENT, []))
    splits = {one.name: one.split for one in benchmarks}
    return [
        {"task": task, "split": splits[FILTERED if task == MEAN_17 else task], **row}
        for task in rows
        for row in rows[task]
    ]


def verdicts_on(benchmark: PairSet, scores: Mapping[str, float]) -> list[Verdicts]:
    """A pair is right if its good sentence has the higher score. A tie is wrong."""
    verdicts = []
    for paradigm, pairs in by_paradigm(benchmark.pairs).items():
        good, bad = np.array([(scores[pair.good], scores[pair.bad]) for pair in pairs]).T
        size = benchmark.sizes[paradigm] if benchmark.sizes else len(pairs)
        ties = int((good == bad).sum())
        verdicts.append(Verdicts(paradigm, pairs[0].phenomenon, size, good > bad, ties))
    return verdicts


def accuracy_rows(task: str, verdicts: Iterable[Verdicts]) -> list[dict[str, Any]]:
    """The total, each phenomenon and each paradigm, in percent. docs/formats.md lists the rows.

    A total is the mean of the paradigms, but filtered BLiMP's is that of its phenomena. BabyLM
    pools a phenomenon's pairs, so in a sample each paradigm weighs what it does in the whole.
    """
    every = sorted(verdicts, key=lambda one: (one.phenomenon, one.paradigm))
    groups = {x.phenomenon: [one for one in every if one.phenomenon == x.phenomenon] for x in every}
    pooled = [one.size / sum(x.size for x in groups[one.phenomenon]) for one in every]
    weights = pooled if task == FILTERED else None
    total = mean_of_items([one.right for one in every], weights)
    tied = 100 * np.average([one.ties / len(one.right) for one in every], weights=weights)
    counts = {"pairs": sum(len(one.right) for one in every), "ties": sum(x.ties for x in every)}
    rows = [
        {"metric": "accuracy", **total, **counts},
        {"metric": "accuracy with ties halved", "value": total["value"] + float(tied) / 2},
    ]
    for phenomenon, own in groups.items():
        mean = mean_of_items([one.right for one in own], [one.size for one in own])
        rows.append({"metric": "phenomenon accuracy", "phenomenon": phenomenon, **mean})
    details = {
        "phenomenon": [one.phenomenon for one in every],
        "paradigm": [one.paradigm for one in every],
        "value": [100 * float(one.right.mean()) for one in every],
        "pairs": [len(one.right) for one in every],
        "ties": [one.ties for one in every],
        "paradigm_pairs": [one.size for one in every],
    }
    return [*rows, {"metric": "paradigm accuracy", **details}]


def mean_17_rows(
    filtered: Sequence[Mapping[str, Any]], supplement: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The DYAD paper's headline, from `accuracy_rows`. No rows, unless all 17 parts are there."""
    sets = filtered, supplement
    groups = [[row for row in rows if row["metric"] == "phenomenon accuracy"] for rows in sets]
    if list(map(len, groups)) != [12, 5]:
        return []
    strata = [stratum for rows in groups for row in rows for stratum in unpacked(row["items"])]
    items = mean_of_items([scores for _, scores in strata], [weight for weight, _ in strata])
    totals = [{row["metric"]: row for row in rows} for rows in sets]
    counts = {name: sum(x["accuracy"][name] for x in totals) for name in ("pairs", "ties")}
    halved = [total["accuracy with ties halved"]["value"] for total in totals]
    return [
        {"metric": "accuracy", **items, **counts},
        {"metric": "accuracy with ties halved", "value": (12 * halved[0] + 5 * halved[1]) / 17},
    ]
