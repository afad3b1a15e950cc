"""Explained effect against the edges or heads that are kept: a panel for each task."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyadlib.lab.circuit_curves import (
    CONTROL,
    CONVERTED,
    ORIGINAL,
    SPARSE,
    SPARSER,
    Panel,
    factor_text,
    published_factor,
)
from dyadlib.lab.intervals import LEVEL
from dyadlib.lab.style import colour, marker

_LOOKS = {each: (colour(each), marker(each)) for each in (ORIGINAL, CONTROL, SPARSER, *CONVERTED)}
_SPARSE_LOOK = (colour(SPARSE), marker(SPARSE))  # and that of the reader's second checkpoint
_WIDEST = (-0.3, 1.5)  # bands are cut off here, unless a curve goes further


def effect_figure(panels: Sequence[Panel], unit: str, ranking: str, threshold: float) -> Figure:
    columns, rows = min(len(panels), 2), -(-len(panels) // 2)
    size = (max(7, 5.2 * columns), 0.5 + 3.9 * rows)
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False)
    for axes, panel in zip(grid.flat, panels, strict=False):
        axes.set_title(f"{panel.task}: {panel.model}", parse_math=False)
        notes = _notes(panel, unit, ranking)
        if any(not each.obstacle for each in panel.versions):
            _draw(axes, panel, unit, ranking, threshold)
            axes.set_xlabel("\n".join([f"{unit} kept", *notes]), parse_math=False)
        else:
            text = "\n".join(notes if panel.versions else ["not recorded", *notes])
            axes.text(0.5, 0.5, text, ha="center", va="center", parse_math=False)
            axes.set(xticks=[], yticks=[])
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    return figure


def _notes(panel: Panel, unit: str, ranking: str) -> list[str]:
    notes = [f"{each.version} {each.obstacle}" for each in panel.versions if each.obstacle]
    for each in panel.comparisons():
        if each.baseline.version == ORIGINAL and not each.obstacle:
            notes.append(
                f"original / {each.curves.version}: {factor_text(each.factor(unit, ranking))}"
            )
    is_papers = not panel.versions or any(each.version == SPARSE for each in panel.versions)
    if is_papers and (paper := published_factor(panel.task, unit, ranking)):
        notes.append("published for sparse: {}× ({})".format(*paper))
    return [textwrap.fill(note, 64) for note in notes]


def _draw(axes: Axes, panel: Panel, unit: str, ranking: str, threshold: float) -> None:
    crossings, (least, most) = {}, _WIDEST
    for curves in (each for each in panel.versions if not each.obstacle):
        counts, effect = curves.counts(unit), curves.effect(unit, ranking)
        ink, mark = _LOOKS.get(curves.version, _SPARSE_LOOK)
        band = np.quantile(effect[:, 1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=1)
        axes.fill_between(counts, *band, color=ink, alpha=0.13, linewidth=0)
        least, most = min(least, effect[:, 0].min() - 0.05), max(most, effect[:, 0].max() + 0.05)
        crossings[curves.version] = needed = curves.needed(unit, ranking)[0]
        label = f"{curves.version}: {needed:,.0f}"
        axes.plot(counts, effect[:, 0], color=ink, marker=mark, markersize=3, label=label)
        axes.plot([needed], [threshold], "o", color=ink, markerfacecolor="white", zorder=4)
    axes.axhline(threshold, color="#444444", linestyle="--", linewidth=1)
    axes.set(xscale="log", ylabel="explained effect")
    low, high = axes.get_ylim()
    low, high = axes.set_ylim(max(low, least), min(high, most))
    line = (threshold - low) / (high - low)
    # The legend stays on the roomier side of the threshold, whose line would strike it out.
    room = (0, 0, 1, line) if line > 0.5 else (0, line, 1, 1 - line)
    title = f"{unit} to reach {threshold:g}"
    for text in axes.legend(title=title, fontsize=8.5, bbox_to_anchor=room).get_texts():
        text.set_parse_math(False)

    other = next((name for name in crossings if name not in _LOOKS), None)
    if other and ORIGINAL in crossings:
        ends, ink = (crossings[other], crossings[ORIGINAL]), _SPARSE_LOOK[0]
        axes.plot(ends, [threshold] * 2, color=ink, linewidth=3.5, alpha=0.6)
        axes.annotate(
            f"{ends[1] / ends[0]:.1f}×",
            (min(ends), threshold),
            xytext=(-4, 6),
            textcoords="offset points",
            color=ink,
            fontweight="bold",
            ha="right",
        )
