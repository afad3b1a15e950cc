"""Quality against the compute spent on training: the same models, trained for fewer steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy.interpolate import PchipInterpolator

from dyadlib.lab.architectures import FAMILIES
from dyadlib.lab.comparison import curves, means
from dyadlib.lab.pretraining_presets import Plan
from dyadlib.lab.style import plain_ticks

ARMS = ("dense", "IT-4", "narrow")  # and any of the reader's own
SHARES = {"smoke": (2 / 3,), "cpu": (1 / 9, 1 / 3)}  # of the preset's steps
_LEAST_STEPS = 40  # fewer might not beat token frequencies
_WHO = ["model", "arm", "steps"]


def shorter_plans(preset: str, plans: Sequence[Plan]) -> list[Plan]:
    """Each is a run of its own, with its whole schedule: a checkpoint's rate has not yet fallen."""
    return [
        replace(one, recipe=replace(one.recipe, steps=steps))
        for share in SHARES.get(preset, ())
        for one in plans
        if one.model == FAMILIES[0]  # the others train for a share of its steps already
        if (steps := round(share * (one.recipe.steps or 0))) >= _LEAST_STEPS
        if one.arm.name in ARMS or not (one.arm.is_stock or one.arm.is_rival)
    ]


def with_compute(rows: pd.DataFrame, costs: pd.DataFrame) -> pd.DataFrame:
    """The rows of the arms with several budgets, and what their steps cost by `step_costs`."""
    a_step = costs.pivot_table("value", _WHO[:2], "metric")
    rows = rows.join(a_step, on=_WHO[:2], how="inner")
    rows = rows[rows.groupby(_WHO[:2]).steps.transform("nunique") > 1]
    flops, seconds = (rows.steps * rows[f"step {unit}"] for unit in ("FLOPs", "seconds"))
    return rows.assign(TFLOPs=flops / 1e12, minutes=seconds / 60)


def share_of_compute(rows: pd.DataFrame, unit: str) -> pd.DataFrame:
    """What an arm spent, as a percentage of what dense needs for the same validation loss.

    Each seed's dense runs are joined by a monotone cubic in the logarithm of compute, and a loss
    outside their range gives no share. The mean and its 95% t interval are of the logarithms.
    """
    found = []
    for _, own in rows.query("metric == 'validation loss'").groupby(["model", "seed"]):
        dense, others = own[own.arm == "dense"].sort_values("value"), own[own.arm != "dense"]
        if len(dense) > 1:
            needed = PchipInterpolator(dense.value, np.log(dense[unit]), extrapolate=False)
            found.append(others.assign(value=np.log(others[unit]) - needed(others.value)))
    logs = pd.concat([rows[:0], *found])
    logs = logs[logs.value.notna().groupby([logs[name] for name in _WHO]).transform("all")]
    if logs.empty:
        return pd.DataFrame(columns=["model", "steps", "arm", "seeds", "value", "low", "high"])
    shares = means(logs, "validation loss", by=["model", "steps"])
    return shares.assign(**100 * np.exp(shares[["value", "low", "high"]]))


def against_compute(rows: pd.DataFrame, metric: str, label: str) -> Figure:
    """The mean over seeds in a band of their range, against FLOPs and against time."""
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True)
    for axes, unit in zip(panels, ["TFLOPs", "minutes"], strict=True):
        curves(rows, metric, unit, axes, legend=axes is panels[0])
        axes.set(xscale="log", xlabel=f"training {unit}")
        plain_ticks(axes.xaxis)
    panels[0].set_ylabel(label)
    return figure
