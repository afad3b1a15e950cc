"""The study's figures, drawn from stored results alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyadlib.lab.intervals import interval
from dyadlib.lab.style import colour, marker
from dyadlib.studies.blimp import papers
from dyadlib.studies.blimp.estimates import CHANCE, Score
from dyadlib.studies.blimp.evaluation import UNIGRAM
from dyadlib.studies.blimp.report import on

_PUBLISHED = {"GPT-2-large": ("#D55E00", "P"), "humans": ("#777777", "*")}


def accuracy_figure(scores: Sequence[Score]) -> Figure:
    """A panel for each benchmark. Published figures are hollow, and have no interval."""
    groups = [on(name, scores) for name in dict.fromkeys(score.benchmark for score in scores)]
    published = [papers.counterparts(group) for group in groups]
    heights = [len(group) + table.shape[1] for group, table in zip(groups, published, strict=True)]
    figure, panels = pyplot.subplots(
        len(groups),
        figsize=(8, 1 + 0.4 * len(groups) + 0.2 * sum(heights)),
        height_ratios=heights,
        sharex=True,
        squeeze=False,
    )
    for axes, group, table in zip(panels[:, 0], groups, published, strict=True):
        for place, score in enumerate(group):
            _plot(axes, [score.total], [place], score)
            if score.arm == UNIGRAM:
                axes.axvline(score.ties_halved, color="#777777", ls=":", lw=1)
                axes.text(score.ties_halved, place, "  ties halved", va="center", color="#777777")
        for place, name in enumerate(table, len(group)):
            axes.plot(table[name]["total"], place, **_published_look(name))
        _label_rows(axes, [*(s.model for s in group), *(f"{n} (published)" for n in table)])
        axes.set_title(group[0].benchmark, loc="left")
    panels[-1, 0].set_xlabel("accuracy (%); the dashed line is chance")
    return figure


def phenomenon_figure(scores: Sequence[Score], benchmark: str) -> Figure:
    """A panel for each architecture, each with the floor, the landmark and published figures."""
    scores = on(benchmark, scores)
    architectures = list(dict.fromkeys(s.architecture for s in scores if s.architecture))
    groups = [[s for s in scores if s.architecture in (name, None)] for name in architectures]
    phenomena = list(scores[0].phenomena)
    row_inches = 0.1 + 0.07 * max(map(len, groups))
    figure, panels = pyplot.subplots(
        ncols=len(groups),
        figsize=(max(8, 2 + 3.5 * len(groups)), 2 + row_inches * len(phenomena)),
        sharey=True,
        squeeze=False,
    )
    places = np.arange(len(phenomena))
    for axes, architecture, group in zip(panels[0], architectures, groups, strict=True):
        for score, offset in zip(group, np.linspace(-0.27, 0.27, len(group)), strict=True):
            _plot(axes, [score.phenomena[name] for name in phenomena], places + offset, score)
        for name, column in papers.counterparts(group).items():
            look = _published_look(name)
            axes.plot(column.reindex(phenomena), places, label=f"{name} (published)", **look)
        _label_rows(axes, [name.replace("_", " ") for name in phenomena])
        for place in places[::2]:
            axes.axhspan(place - 0.5, place + 0.5, color="#F4F4F4", lw=0, zorder=0)
        axes.set(title=architecture, xlabel="accuracy (%)", xlim=(-3, 103))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.55 / row_inches / len(phenomena)))
    return figure


def _plot(axes: Axes, draws: Sequence[np.ndarray], places: Any, score: Score) -> None:
    estimates, lows, highs = np.array([interval(values) for values in draws]).T
    shade, shape = colour(score.arm), marker(score.arm)
    axes.hlines(places, lows, highs, color=shade, lw=1.2)
    axes.plot(estimates, places, ls="", color=shade, marker=shape, label=score.model)


def _published_look(name: str) -> dict[str, Any]:
    arm = name.split()[-1]
    shade, shape = _PUBLISHED.get(name) or (colour(arm), marker(arm))
    return {"ls": "", "color": shade, "marker": shape, "markerfacecolor": "none", "markersize": 7}


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.axvline(CHANCE, color="#777777", ls="--", lw=1)
