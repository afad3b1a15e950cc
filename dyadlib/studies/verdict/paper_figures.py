"""The DYAD paper's own figures, from data/published."""

from matplotlib import pyplot
from matplotlib.figure import Figure

from dyadlib.lab.style import colour, marker
from dyadlib.studies.verdict import paper_tables


def layer_time_bars() -> Figure:
    models = paper_tables.layer_time_table().groupby("model")
    figure, panels = pyplot.subplots(
        ncols=len(models), figsize=(9, 3.6), sharey=True, width_ratios=models.size()
    )
    for axes, (model, rows) in zip(panels, models, strict=True):
        arms, shades = rows["arm"].str.replace(" ", "\n"), [colour(arm) for arm in rows["arm"]]
        axes.bar(arms, rows["forward_ms"], color=shades)
        tops = axes.bar(
            arms, rows["backward_ms"], bottom=rows["forward_ms"], color=shades, alpha=0.45
        )
        axes.bar_label(tops, [f"{speedup:.2f}×" for speedup in rows["speedup"]], fontsize=8)
        axes.tick_params(axis="x", labelsize=8)
        axes.set_title(str(model))
        axes.grid(False, axis="x")
    panels[0].set_ylabel("ms: forward, and backward (pale)")
    return figure


def width_curve() -> Figure:
    rows = paper_tables.width_table()
    figure, axes = pyplot.subplots(figsize=(6, 3.4))
    axes.plot(rows["width"], rows["speedup"], color=colour("IT-4"), marker=marker("IT-4"))
    axes.axhline(1, color="#777777", ls="--", lw=1)
    axes.set(xticks=rows["width"], xlabel="width", ylabel="speed over dense")
    return figure


def memory_bars() -> Figure:
    rows = paper_tables.memory_table()
    figure, (weights, peak) = pyplot.subplots(ncols=2, figsize=(7, 3.2))
    shades = [colour(arm) for arm in rows["arm"]]
    weights.bar_label(weights.bar(rows["arm"], rows["weights_mib"], color=shades), fmt="%.0f")
    weights.set(title="Weights, derived from the authors' configuration", ylabel="MiB")
    bars = peak.bar(rows["arm"], rows["unverified_peak_mb"], fill=False, ec=shades, hatch="//")
    peak.bar_label(bars, fmt="%.0f")
    peak.set(title="Peak in training, UNVERIFIED", ylabel="MB")
    for axes in (weights, peak):
        axes.grid(False, axis="x")
        axes.margins(y=0.1)
    return figure
