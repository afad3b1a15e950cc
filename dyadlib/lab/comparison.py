"""Paired gaps between arms, with 95% intervals, and the plots of them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from dyadlib.lab.item_scores import unpacked
from dyadlib.lab.style import in_order, looks

LEVEL = 0.95
_CORRELATIONS = {"MCC", "Spearman", "Pearson"}
_NOT_SETTINGS = {"value", "items", "key"}


def compare(
    results: pd.DataFrame,
    metric: str,
    against: str = "dense",
    by: Sequence[str] = ("model", "task"),
    share: float = 1.0,
    level: float = LEVEL,
) -> pd.DataFrame:
    """Each arm's mean gap to the arm `against`, over the seeds that both have.

    The interval from `low` to `high` is Student's paired t over the seeds. Where rows hold
    `items`, the doubt from the benchmark's finite size is added in quadrature, paired by item.
    With one seed that alone is left, and it speaks of those two models only; with no items
    either, there is no interval. `share=0.9` gives the gap to 90% of the baseline.
    """
    gaps = []
    for names, arms in _groups(results, metric, by):
        for arm, own in arms.items():
            seeds = own.index.intersection(arms[against].index) if against in arms else []
            if arm != against and len(seeds):
                ours, theirs = own.loc[seeds], arms[against].loc[seeds]
                both = {"value": ours.value.mean(), "baseline": theirs.value.mean()}
                gap = _interval([(1, ours), (-share, theirs)], "gap", level)
                gaps.append(names | {"arm": arm, "seeds": len(seeds)} | both | gap)
    columns = [*by, "arm", "seeds", "value", "baseline", "gap", "low", "high"]
    return pd.DataFrame(gaps, columns=columns)


def means(
    results: pd.DataFrame, metric: str, by: Sequence[str] = ("model", "task")
) -> pd.DataFrame:
    """Each arm's own mean, with such an interval. To tell two arms apart, use `compare`.

    The interval of an accuracy or a score ends where its scale does.
    """
    rows = [
        names | {"arm": arm, "seeds": len(own)} | _on_scale(_interval([(1, own)], "value"), own)
        for names, arms in _groups(results, metric, by)
        for arm, own in arms.items()
    ]
    return pd.DataFrame(rows, columns=[*by, "arm", "seeds", "value", "low", "high"])


def with_margin(table: pd.DataFrame) -> pd.Series:
    """What `means` gave, as "61.2 ±1.4", or as "97.0 (88.1–100.0)" where the scale cut it."""

    def in_words(value: float, low: float, high: float) -> str:
        if math.isclose(high - value, value - low, abs_tol=1e-6):
            return f"{value:.1f} ±{high - value:.1f}"
        return f"{value:.1f}" + f" ({low:.1f}–{high:.1f})" * (not math.isnan(low))

    return pd.Series(map(in_words, table.value, table.low, table.high), table.index, dtype=str)


def forest(gaps: pd.DataFrame, label: str = "gap to dense", axes: Axes | None = None) -> Figure:
    """Draw what `compare` or `means` gave: a row for each arm, with its interval."""
    if axes is None:
        _, axes = pyplot.subplots(figsize=(7, 1.3 + 0.27 * len(gaps)))
    groups = gaps.columns[: list(gaps.columns).index("arm")]
    names = gaps[[*(name for name in groups if gaps[name].nunique() > 1), "arm"]]
    look, middle = looks(gaps.arm), "gap" if "gap" in gaps else "value"
    for place, row in enumerate(gaps.to_dict("records")):
        axes.hlines(place, row["low"], row["high"], color=look[row["arm"]]["color"])
        axes.plot(row[middle], place, markersize=6, **look[row["arm"]])
    if middle == "gap":
        axes.axvline(0, color="black", linewidth=0.8)
    labels = [", ".join(filter(None, map(str, row))) for row in names.to_numpy()]
    axes.set_yticks(range(len(gaps)), labels)
    axes.set(ylim=(len(gaps) - 0.4, -0.6), xlabel=label)
    axes.locator_params("x", steps=[1, 2, 5, 10])  # a step of 2.5 has labels that collide
    axes.grid(axis="y", visible=False)
    return axes.get_figure(root=True)  # type: ignore[return-value]


def curves(results: pd.DataFrame, metric: str, x: str, axes: Axes, legend: bool = True) -> Axes:
    """Draw each arm's mean over seeds against the column `x`, in a band of their range."""
    rows = results[results.metric == metric]
    _refuse_repeats(rows, ["arm", "seed", x])
    for arm, look in looks(in_order(rows.arm)).items():
        line = rows[rows.arm == arm].groupby(x).value.agg(["mean", "min", "max"])
        axes.plot(line["mean"], label=arm, markevery=1 + len(line) // 8, **look)
        axes.fill_between(line.index, line["min"], line["max"], color=look["color"], alpha=0.15)
    if legend:
        # With its labels given, a legend also shows the names that start with an underscore.
        axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines])
    axes.set_xlabel(x)
    return axes


def _groups(
    results: pd.DataFrame, metric: str, by: Sequence[str]
) -> list[tuple[dict[str, Any], dict[str, pd.DataFrame]]]:
    """For each group, its names and each arm's rows by seed."""
    rows = results[results.metric == metric]
    if rows.empty:
        known = ", ".join(results.metric.unique())
        raise ValueError(f"these results have no metric {metric!r}: choose from {known}")
    _refuse_repeats(rows, [*by, "arm", "seed"])
    rows = rows.assign(seed=rows.seed.fillna(-1), _all=0)
    return [
        (
            dict(zip(by, names[1:], strict=True)),
            {arm: group[group.arm == arm].set_index("seed") for arm in in_order(group.arm)},
        )
        for names, group in rows.groupby(["_all", *by], sort=False, dropna=False)
    ]


def _refuse_repeats(rows: pd.DataFrame, identity: list[str]) -> None:
    for _, same in rows[rows.duplicated(identity, keep=False)].groupby(identity, dropna=False):
        differing = [
            name
            for name in same
            if name not in _NOT_SETTINGS and same[name].nunique(dropna=False) > 1
        ]
        raise ValueError(
            f"{len(same)} rows share their {', '.join(identity)}, and differ in "
            f"{', '.join(differing) or 'no setting'}: keep one kind, or add its column to `by`"
        )


def _interval(
    terms: list[tuple[float, pd.DataFrame]], name: str, level: float = LEVEL
) -> dict[str, float]:
    """Of the mean over seeds of a weighted sum of arms."""
    values = sum(factor * rows.value.to_numpy() for factor, rows in terms)
    mean, count, level = float(np.mean(values)), np.size(values), (1 + level) / 2
    margins = [stats.t.ppf(level, count - 1) * stats.sem(values)] if count > 1 else []
    if (error := _error_over_items(terms)) is not None:
        margins.append(stats.norm.ppf(level) * error)
    margin = math.hypot(*margins) if margins else math.nan
    return {name: mean, "low": mean - margin, "high": mean + margin}


def _on_scale(mean: dict[str, float], rows: pd.DataFrame) -> dict[str, float]:
    if not re.search(r"\b(accuracy|score)\b", rows.metric.iloc[0]):
        return mean
    can_be_negative = (rows.value < 0).any() or _CORRELATIONS & set(rows.get("measure", ()))
    least = -100 if can_be_negative else 0
    return mean | {end: float(np.clip(mean[end], least, 100)) for end in ("low", "high")}


def _error_over_items(terms: list[tuple[float, pd.DataFrame]]) -> float | None:
    if any("items" not in rows or rows["items"].isna().any() for _, rows in terms):
        return None
    models = [(factor / len(rows), unpacked(x)) for factor, rows in terms for x in rows["items"]]
    if len({tuple(len(scores) for _, scores in strata) for _, strata in models}) > 1:
        raise ValueError("these models were scored on different items, so they cannot be paired")
    variance = 0.0
    for index in range(len(models[0][1])):
        combined = sum(factor * strata[index][0] * strata[index][1] for factor, strata in models)
        if np.size(combined) > 1:
            variance += float(np.var(combined, ddof=1)) / np.size(combined)
    return math.sqrt(variance)
