"""Every finding with its interval, beside the bar that its claim sets."""

from collections.abc import Sequence
from math import isnan

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyadlib.lab.intervals import Interval
from dyadlib.lab.style import colour, marker
from dyadlib.studies.verdict.claims import HOLDS, Bar, Claim, Finding

_GREY = "#777777"


def findings_figure(claims: Sequence[Claim]) -> Figure:
    """A panel for each claim, and beside it the margin kept, where findings have one."""
    has_margins = any(finding.margin for claim in claims for finding in claim.findings)
    heights = [max(len(claim.findings), 1) + 1 for claim in claims]
    figure, panels = pyplot.subplots(
        len(claims),
        1 + has_margins,
        figsize=(9, 0.7 + 0.85 * len(claims) + 0.2 * sum(heights)),
        height_ratios=heights,
        sharey="row",
        squeeze=False,
    )
    for claim, (axes, *beside) in zip(claims, panels, strict=True):
        axes.set_title(f"{claim.title}: {claim.verdict}", loc="left", parse_math=False)
        if not claim.findings:
            for each in (axes, *beside):
                each.set_axis_off()
            axes.text(0, 0.5, "no results", color=_GREY, va="center", transform=axes.transAxes)
            continue
        for place, finding in enumerate(claim.findings):
            _plot(axes, place, finding, finding.ours, "no comparison")
            if not isnan(finding.published):
                _plot_published(axes, place, finding)
            if finding.margin:
                _plot(beside[0], place, finding, finding.margin.kept, "dense does not clear chance")
        labels = [each.case + ("" if each.counts else " (not counted)") for each in claim.findings]
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set_ylim(len(labels) - 0.25, -1.25)
        names = (claim.measure, "% of dense's margin over chance that is kept")
        for each, name in zip((axes, *beside), names, strict=False):
            _draw_bar(each, claim.bar)
            each.set_xlabel(name)
            each.grid(False, axis="y")
    return figure


def _draw_bar(axes: Axes, bar: Bar) -> None:
    axes.axvline(bar.value, color=_GREY, ls="--", lw=1)
    text, side = (f"← {HOLDS} ", "right") if bar.lower_is_better else (f" {HOLDS} →", "left")
    axes.text(bar.value, -0.6, text, color=_GREY, ha=side, va="bottom", fontsize=8)


def _plot(axes: Axes, place: int, finding: Finding, ours: Interval, otherwise: str) -> None:
    if isnan(ours.estimate):
        _note(axes, place, otherwise)
        return
    arm = finding.arm
    axes.plot([ours.low, ours.high], [place, place], color=colour(arm), lw=1.2)
    axes.plot(ours.estimate, place, color=colour(arm), marker=marker(arm))


def _plot_published(axes: Axes, place: int, finding: Finding) -> None:
    axes.plot(finding.published, place, marker="o", color=_GREY, mfc="none", markersize=7)
    if "UNVERIFIED" in finding.published_for:
        axes.text(finding.published, place, "   ?", color=_GREY, va="center", fontsize=8)


def _note(axes: Axes, place: int, text: str) -> None:
    where = axes.get_yaxis_transform()
    box = {"color": "white", "pad": 0}
    axes.text(0.02, place, text, color=_GREY, va="center", fontsize=8, transform=where, bbox=box)
