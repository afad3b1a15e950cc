"""From stored verdicts to accuracies, with the bootstrap draws that give their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dyadlib.lab import intervals
from dyadlib.lab.pair_sets import FILTERED
from dyadlib.lab.results import Result
from dyadlib.studies.blimp.verdicts import unpack_verdicts

CHANCE = 50.0


@dataclass(frozen=True, repr=False)
class Score:
    """One model on one benchmark, averaged over its seeds. Arrays are draws, in percent."""

    benchmark: str
    model: str
    architecture: str | None  # None for the unigram floor and the landmark
    arm: str
    results: list[Result]  # one for each seed
    seed_totals: list[float]
    total: np.ndarray
    ties_halved: float  # the total if a coin settled each tie
    phenomena: dict[str, np.ndarray]
    paradigms: dict[str, float]


def estimate(results: Sequence[Result]) -> list[Score]:
    """Return the scores by benchmark. Models that met the same pairs are resampled together."""
    benchmarks = list(dict.fromkeys(result.settings["benchmark"] for result in results))
    groups: dict[tuple[object, ...], list[Result]] = {}
    for result in results:
        sample = (result.settings["benchmark"], result.settings["per_paradigm"])
        groups.setdefault((*sample, result.data[0].fingerprint), []).append(result)
    scores = [score for group in groups.values() for score in _on_the_same_pairs(group)]
    return sorted(scores, key=lambda score: benchmarks.index(score.benchmark))


def _on_the_same_pairs(results: list[Result]) -> list[Score]:
    benchmark, layout = results[0].settings["benchmark"], results[0].numbers["paradigms"]
    rng = np.random.default_rng(0)
    paradigms, tied = {}, {}  # (results, draws) and (results,) for each paradigm
    for name in layout:
        entries = [result.numbers["paradigms"][name] for result in results]
        right = np.array([unpack_verdicts(entry) for entry in entries])
        paradigms[name] = 100 * intervals.over_items(right, rng)
        tied[name] = np.array([100 * entry["ties"] / entry["scored"] for entry in entries])
    phenomena, total = _means(benchmark, layout, paradigms)
    _, total_tied = _means(benchmark, layout, tied)

    scores = []
    for model in dict.fromkeys(result.settings["model"] for result in results):
        rows = [row for row, result in enumerate(results) if result.settings["model"] == model]
        own = [results[row] for row in rows]
        seeds = [result.seed or 0 for result in own]
        scores.append(
            Score(
                benchmark,
                model,
                own[0].settings["architecture"],
                own[0].settings["arm"],
                own,
                seed_totals=total[rows, 0].tolist(),
                total=intervals.over_seeds(total[rows], seeds),
                ties_halved=float(np.mean(total[rows, 0] + total_tied[rows] / 2)),
                phenomena={
                    name: intervals.over_seeds(draws[rows], seeds)
                    for name, draws in phenomena.items()
                },
                paradigms={name: draws[rows, 0].mean() for name, draws in paradigms.items()},
            )
        )
    return scores


def _means(
    benchmark: str, layout: dict[str, Any], paradigms: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The mean of each phenomenon, and the benchmark's own total."""
    members: dict[str, list[str]] = {}
    for name, entry in layout.items():
        members.setdefault(entry["phenomenon"], []).append(name)
    # BabyLM pools a phenomenon's pairs, so in a sample each paradigm weighs what it does there.
    phenomena = {
        phenomenon: np.average(
            [paradigms[name] for name in names], 0, [layout[name]["size"] for name in names]
        )
        for phenomenon, names in sorted(members.items())
    }
    parts = phenomena if benchmark == FILTERED else paradigms
    return phenomena, np.mean(list(parts.values()), axis=0)
