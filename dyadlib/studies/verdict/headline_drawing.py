"""The main findings in one figure: a row for each arm, and a panel for each measure."""

import textwrap
from math import isnan
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from dyadlib.lab.arms import DENSE
from dyadlib.lab.style import colour, marker
from dyadlib.studies.verdict.headline import CONTROLS, Band, Panel, Point, missing_controls, place
from dyadlib.studies.verdict.pairing import PAPERS_ARM

_GREY = "#666666"
_FLOOR = ("", "floor (dashed)")
_FARTHEST_FLOOR = 2  # times the largest value; a floor beyond that is named, and not drawn
_KEY = (
    "IT, OT and DT are DYAD's variants. With 4 blocks a layer has half of dense's weights, and "
    "with 8 a quarter. Shaded: controls, which are other layers with half the weights; narrow is "
    "dense at half the width. A floor is what word frequency or a constant answer gets. A "
    "dash: not measured."
)

Row = tuple[str, str]  # family and arm


def headline_figure(cost: Band, quality: Band) -> Figure:
    heights = [1.3 + 0.21 * max(len(_rows(band)), 2) for band in (cost, quality)]
    figure = pyplot.figure(figsize=(10, 1.0 + sum(heights)))
    parts = figure.subfigures(2, 1, height_ratios=heights, squeeze=False)
    for part, band in zip(parts.flat, (cost, quality), strict=True):
        _draw_band(part, band)
    seeds = sorted({point.seeds for panel in quality.panels for point in panel.points})
    key = _KEY + f" *: {' or '.join(map(_seeds, seeds[:-1]))} only." * (len(seeds) > 1)
    if lacking := missing_controls(quality):
        key += f" Not recorded: the quality of {', '.join(lacking)}."
    figure.supxlabel(textwrap.fill(key, 160), fontsize=8.5, color=_GREY, x=0.005, ha="left")
    return figure


def _rows(band: Band) -> list[Row]:
    found = {(point.family, point.arm) for panel in band.panels for point in panel.points}
    floor = [_FLOOR] if any(panel.floor for panel in band.panels) else []
    return sorted(found, key=lambda row: place(*row)) + floor


def _draw_band(part: SubFigure, band: Band) -> None:
    rows = _rows(band)
    seeds = max((point.seeds for panel in band.panels for point in panel.points), default=0)
    scale = (band.scale or "not recorded") + f", {_seeds(seeds)}" * bool(seeds)
    part.suptitle(f"{band.name}: {scale}\n{band.note}", x=0.005, ha="left", size=9.5, weight=400)
    panels = part.subplots(1, len(band.panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(panels, band.panels, strict=True):
        _draw_panel(axes, panel, rows, seeds)
    panels[0].set_yticks(range(len(rows)), list(map(_name, rows)))
    panels[0].set_ylim(max(len(rows), 1) - 0.4, -0.6)


def _name(row: Row) -> str:
    family, arm = row
    return f"{family} {'DYAD-' * bool(PAPERS_ARM.match(arm))}{arm}".strip()


def _draw_panel(axes: Axes, panel: Panel, rows: list[Row], seeds: int) -> None:
    title = ", ".join(filter(None, [panel.title, panel.scale]))
    axes.set_title(title, fontweight="bold", fontsize=9.5)
    axes.set_xlabel(panel.unit)
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if not panel.points:
        axes.set_xticks([])
        axes.text(0.5, 0.5, "not recorded", color=_GREY, ha="center", transform=axes.transAxes)
        return

    points = {(point.family, point.arm): point for point in panel.points}
    for at, row in enumerate(rows):
        if row[1] in CONTROLS:
            axes.axhspan(at - 0.5, at + 0.5, color="#F1F1F1", lw=0, zorder=0)
        if point := points.get(row):
            _draw_point(axes, at, point, panel.decimals, seeds)
        elif row != _FLOOR:
            _label(axes, at, "–", _GREY)
        if point and point.arm == DENSE:
            last = max(index for index, each in enumerate(rows) if each[0] == point.family)
            axes.vlines(point.value.estimate, at, last + 0.5, color="black", lw=0.7)
    if panel.floor:
        name, value = panel.floor
        is_near = value < _FARTHEST_FLOOR * max(point.value.estimate for point in panel.points)
        _label(axes, len(rows) - 1, f"{value:,.{panel.decimals}f}", _GREY)
        if is_near:
            axes.axvline(value, color=_GREY, ls="--", lw=1)
        where, box = axes.get_yaxis_transform(), {"color": "white", "pad": 0.5}
        look: dict[str, Any] = {"ha": "right", "va": "center", "color": _GREY, "size": 8.5}
        name += ", off scale" * (not is_near)
        axes.text(0.98, len(rows) - 1, name, transform=where, in_layout=False, bbox=box, **look)
    axes.margins(x=0.08)
    if not panel.floor:  # a cost has a true zero
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])


def _draw_point(axes: Axes, at: int, point: Point, decimals: int, seeds: int) -> None:
    value, low, high = point.value
    ink = colour(point.arm)
    if not isnan(low):
        axes.plot([low, high], [at, at], color=ink, lw=1.5)
    axes.plot(value, at, color=ink, marker=marker(point.arm), markersize=6)
    _label(axes, at, f"{value:,.{decimals}f}{'*' * (point.seeds < seeds)}", "black")


def _label(axes: Axes, at: int, text: str, ink: str) -> None:
    """In a column to the right of the panel."""
    axes.text(1.02, at, text, color=ink, va="center", size=9, transform=axes.get_yaxis_transform())


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"
