"""The profiling study's figures."""

from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from dyadlib.lab.style import colour, marker
from dyadlib.pattern import Pattern
from dyadlib.studies.speed import report
from dyadlib.studies.speed.study import Measured

PHASES = {"inference": "forward", "training": "forward and backward"}
_SWEPT = {"width": "width (input features)", "tokens": "tokens in a call"}


def minibatch_bars(measured: Measured) -> Figure:
    """Forward and backward time of each arm, with a panel for each model."""
    table = report.minibatch_table(measured)
    models = table.groupby("model", sort=False)
    figure, axes = pyplot.subplots(1, len(models), figsize=(9, 3.2), sharey=True, squeeze=False)
    for axis, (model, rows) in zip(axes[0], models, strict=True):
        tints = [colour(arm) for arm in rows["arm"]]
        axis.barh(rows["arm"], rows["forward_ms"], color=tints)
        bars = axis.barh(
            rows["arm"], rows["backward_ms"], left=rows["forward_ms"], color=tints, alpha=0.45
        )
        axis.bar_label(bars, [f"{ratio:.2f}×" for ratio in rows["speedup"]], padding=3)
        axis.set(title=model, xlabel="time (ms)", xlim=(0, 1.25 * rows["total_ms"].max()))
        axis.grid(False, axis="y")
    axes[0, 0].invert_yaxis()
    figure.supxlabel("forward, and backward (pale), with the speed-up", fontsize=9.5)
    return figure


def sweep_curves(measured: Measured) -> Figure:
    """Speed-up against width and against tokens. Bands span the quartiles; losses are shaded."""
    rows = report.with_speedups(measured.rows, "varied", "width", "tokens")
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 6.4), sharey=True)
    for row_of_axes, (phase, title) in zip(axes, PHASES.items(), strict=True):
        for axis, varied in zip(row_of_axes, ("width", "tokens"), strict=True):
            points = rows[(rows["varied"] == varied) & (rows["phase"] == phase)]
            for arm in ("IT-4", "IT-8", "IT-4 torch"):
                line = points[points["arm"] == arm]
                x, tint = line[varied], colour(arm)
                form: dict[str, Any] = {"ls": "--", "mfc": "white"} if arm.endswith("torch") else {}
                axis.plot(x, line["speedup"], marker=marker(arm), color=tint, label=arm, **form)
                axis.fill_between(
                    x, line["speedup_low"], line["speedup_high"], color=tint, alpha=0.15, lw=0
                )
            fixed = "tokens" if varied == "width" else "width"
            axis.set(title=f"{title}, {fixed} = {points[fixed].iloc[0]}", xlabel=_SWEPT[varied])
            _draw_scale(axis, sorted(set(points[varied])))
        row_of_axes[0].set_ylabel("speed-up over the fastest dense (×)")
    paper = report.papers_width_sweep()
    axes[1, 0].plot(paper.index, paper, "x", color="black", label="paper: -CAT, n=4, on a GPU")
    axes[0, 0].set_ylim(bottom=0)
    figure.legend(*axes[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _draw_scale(axis: Axes, values: list[int]) -> None:
    for n in (4, 8):
        limit = n**4 / Pattern(n**2, n**2, n).nonzeros
        axis.axhline(limit, color=colour(f"IT-{n}"), ls=":", label=f"limit of FLOPs, n={n}")
    axis.axhspan(0, 1, color="#D55E00", alpha=0.08, lw=0)
    axis.set_xscale("log")
    ticks = [value for value in values if value.bit_count() == 1]
    axis.set_xticks(ticks, [str(tick) for tick in ticks])
    axis.xaxis.set_minor_locator(NullLocator())


def memory_bars(measured: Measured) -> Figure:
    table = report.memory_table(measured)
    names = table["model"] + ", " + table["arm"]
    tints = [colour(arm) for arm in table["arm"]]
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 1.4 + 0.3 * len(table)), sharey=True)
    titles = {"checkpoint_mib": "checkpoint", "peak_mib": "peak in training"}
    for axis, (column, title) in zip(axes, titles.items(), strict=True):
        axis.bar_label(axis.barh(names, table[column], color=tints), fmt="{:,.0f}", padding=3)
        axis.set(title=title, xlabel="MiB")
        axis.margins(x=0.15)
        axis.grid(False, axis="y")
    axes[0].invert_yaxis()
    return figure
