"""The Pareto front, and whether DYAD moves it.

The cheapest model lies on a front however bad it is, so lying on it proves nothing. A DYAD model
moves the front if it scores above what its family reaches without DYAD at the same cost.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dyadlib.lab.intervals import LEVEL, Interval, standing
from dyadlib.studies.energy.points import Point, missing, recorded_points

YES, NO, CANNOT_TELL = "yes", "no", "cannot tell"
_TRADE = "cheaper but worse than"  # no rival is as cheap, so the front at its cost is unknown
_SAME_COST = 1.1  # a control of DYAD's nominal FLOPs executes a few percent more than DYAD


class Verdict(NamedTuple):
    answer: str  # "yes", "no" or "cannot tell"
    reason: str


class _Comparison(NamedTuple):
    point: Point
    front: float
    gap: Interval
    standing: str


def on_front(costs: Iterable[float], scores: Iterable[float]) -> np.ndarray:
    """For each model, whether no other is as cheap and as good, and better in one of the two."""
    cost, score = (np.array(list(values), float) for values in (costs, scores))
    as_good = (cost[:, None] >= cost) & (score[:, None] <= score)
    return np.logical_not((as_good & ~as_good.T).any(axis=1))


def against_front(points: Sequence[Point]) -> pd.DataFrame:
    """Each DYAD model beside its family's front. The intervals hold at 95% all together."""
    rows = [
        (point.name, round(point.gflops, 3), *np.round([point.glue[0], front, *gap], 2), word)
        for point, front, gap, word in _comparisons(points)
    ]
    columns = ["model", "gflops", "glue", "front", "gap", "gap_low", "gap_high", "standing"]
    return pd.DataFrame(rows, columns=columns)


def front_verdict(points: Sequence[Point] | None = None) -> Verdict:
    """Whether DYAD moves the front of GLUE against FLOPs, by default in the recorded study.

    At one date Joules are FLOPs over a constant, so the answer holds for the estimated energy too.
    """
    lacking: list[str] = []
    if points is None:
        points = recorded_points()
        lacking = missing(points)
    return judge(points, lacking)


def judge(points: Sequence[Point], lacking: Sequence[str]) -> Verdict:
    comparisons = _comparisons(points)
    names: dict[str, list[str]] = {}
    for each in comparisons:
        names.setdefault(each.standing, []).append(each.point.name)
    sentences = [f"{word.capitalize()} the front: {', '.join(names[word])}." for word in names]
    if not comparisons:
        sentences.append("No DYAD model has been scored beside a model without DYAD.")
    if single := {each.point.family for each in comparisons if each.point.seeds == 1}:
        is_all = all(each.point.seeds == 1 for each in comparisons)
        which = "" if is_all else f" as for {', '.join(sorted(single))},"
        sentences.append(f"With one seed,{which} an interval leaves out the luck of training.")
    if lacking:
        sentences.append(f"Not recorded: {', '.join(lacking)}.")

    if any(source.is_sample for point in points for source in point.sources):
        return Verdict(CANNOT_TELL, " ".join(["These scores are on a SAMPLE.", *sentences]))
    all_below = "below" in names and names.keys() <= {"below", _TRADE} and not lacking
    answer = YES if "above" in names else NO if all_below else CANNOT_TELL
    return Verdict(answer, " ".join(sentences))


def _comparisons(points: Sequence[Point]) -> list[_Comparison]:
    pairs = [
        (point, rivals)
        for point in points
        if point.is_dyad
        and (
            rivals := [each for each in points if each.family == point.family and not each.is_dyad]
        )
    ]
    comparisons = []
    for point, rivals in pairs:
        front = _front_at(point.gflops, rivals)
        gaps = point.glue - front
        tail = (1 - LEVEL) / 2 / len(pairs)  # Bonferroni: one lucky arm of many must not decide
        gap = Interval(float(gaps[0]), *map(float, np.quantile(gaps[1:], [tail, 1 - tail])))
        has_match = min(rival.gflops for rival in rivals) <= _SAME_COST * point.gflops
        has_match |= bool(front[0] == point.constant[0])  # no rival beats answers that are free
        word = _TRADE if gap.high < 0 and not has_match else standing(gap)
        comparisons.append(_Comparison(point, float(front[0]), gap, word))
    return comparisons


def _front_at(cost: float, rivals: Sequence[Point]) -> np.ndarray:
    """Draws of the front's height: a line between rivals on the log axis, and flat beyond them."""

    def best_within(most: float) -> np.ndarray:
        affordable = [rival.glue for rival in rivals if rival.gflops <= most]
        return np.max([rivals[0].constant, *affordable], axis=0)  # constant answers cost nothing

    costs = sorted(rival.gflops for rival in rivals)
    low = max((each for each in costs if each <= _SAME_COST * cost), default=costs[0])
    high = min((each for each in costs if each > low), default=None)
    if low >= cost or high is None:
        return best_within(low)
    share = np.log(cost / low) / np.log(high / low)
    return (1 - share) * best_within(low) + share * best_within(high)
