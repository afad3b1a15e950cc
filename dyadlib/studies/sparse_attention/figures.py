"""The study's figures, drawn from stored results alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors, pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyadlib.lab.style import colour, marker
from dyadlib.studies.sparse_attention.outcome import Outcome

TARGET_SHARE, TARGET_EXCESS = 0.05, 0.05
PUBLISHED_SHARE = 0.004  # as reported in arXiv:2512.05865
_SPARSE, _CONTROL = ({"color": colour(x), "marker": marker(x)} for x in ("sparse", "control"))
_INK, _GREY = colour("sparse"), "#777777"
_SMOOTHED_SHARE = 1 / 40  # of the steps


def training(outcome: Outcome) -> Figure:
    curves = pd.DataFrame(outcome.training.numbers["curves"])
    curves.index += 1
    smooth = curves.rolling(max(1, int(len(curves) * _SMOOTHED_SHARE)), min_periods=1).mean()
    figure, (loss, share, multiplier) = pyplot.subplots(1, 3, figsize=(9, 3), sharex=True)
    loss.plot(smooth["cross_entropy"], color=_INK, label="cross-entropy")
    loss.plot(smooth["divergence"], color="black", label="KL divergence")
    loss.plot(curves["allowed"], color=_GREY, linestyle="--", label="limit")
    loss.set_ylabel("nats above the control")
    figure.legend(loc="outside lower left", ncols=3)
    share.plot(100 * smooth["share"], color=_INK)
    share.set_ylabel("open pairs (%)")
    multiplier.plot(curves["multiplier"], color=_INK)
    multiplier.set_ylabel("the penalty's multiplier")
    for axes in (loss, share, multiplier):
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.set_ylim(min(0, axes.get_ylim()[0]), 1.08 * axes.get_ylim()[1])
    return figure


def trade_off(outcome: Outcome) -> Figure:
    numbers = outcome.scores.numbers
    figure, (curve, heads) = pyplot.subplots(1, 2, figsize=(9, 3.8), width_ratios=(3, 2))
    label = "a threshold on the control, no training"
    _points(curve, outcome, numbers["thresholds"], **_CONTROL, label=label)
    if numbers["shifts"]:
        further, label = [numbers["sparse"], *numbers["shifts"]], "sparse, then closed further"
        _points(curve, outcome, further, **_SPARSE, mfc="white", label=label)
    _points(curve, outcome, [numbers["sparse"]], **_SPARSE, ms=7, label="sparse")
    curve.plot(100 * PUBLISHED_SHARE, 0, "k*", ms=9, label="published, against its original")
    if outcome.reference != "original":
        curve.axhline(outcome.control_gain, color="black", ls=":", lw=1, label="our original")
    left = 70 * PUBLISHED_SHARE
    curve.fill_between(
        [left, 100 * TARGET_SHARE], 0, TARGET_EXCESS, color="#009E73", alpha=0.2, label="our target"
    )
    curve.set_xscale("log")
    curve.set_yscale("symlog", linthresh=0.1)
    curve.yaxis.set_major_locator(ticker.FixedLocator([-1, -0.1, 0, 0.05, 0.1, 0.3, 1, 3, 10]))
    low, high = curve.dataLim.intervaly
    curve.set_ylim(low - 0.02 - 0.3 * abs(low), 1.5 * high)
    for axis in (curve.xaxis, curve.yaxis):
        axis.set_major_formatter("{x:g}")
    curve.set_xlabel("open pairs (%)")
    curve.set_ylabel(f"held-out nats above the {outcome.reference}")
    figure.legend(loc="outside lower center", ncols=3)

    shares = np.ma.masked_equal(100 * np.array(numbers["head_shares"]), 0)
    image = heads.imshow(shares, cmap="cividis_r", norm=colors.LogNorm(0.1, 100), aspect="auto")
    figure.colorbar(image, label="open pairs (%); white is none", format="{x:g}")
    heads.set(xlabel="head", ylabel="layer")
    heads.grid(False)
    for axis in (heads.xaxis, heads.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
    return figure


def _points(axes: Axes, outcome: Outcome, scored: Sequence[dict[str, Any]], **style: Any) -> None:
    """One with no open pair has no place on a logarithmic axis."""
    if shown := [each for each in scored if each["share"]]:
        value, low, high = np.array([outcome.excess(each) for each in shown]).T
        shares = [100 * each["share"] for each in shown]
        axes.errorbar(shares, value, np.abs([value - low, high - value]), elinewidth=1, **style)


def maps(outcome: Outcome) -> Figure:
    heads, tokens = (outcome.scores.numbers[name] for name in ("maps", "tokens"))
    figure, panels = pyplot.subplots(
        2, len(heads), figsize=(9, 5.2), sharex=True, sharey=True, squeeze=False
    )
    labels = {"labels": [token.strip() for token in tokens], "fontsize": 7, "parse_math": False}
    for row, version in zip(panels, ("original", "sparse"), strict=True):
        for axes, head in zip(row, heads, strict=True):
            weights = np.ma.masked_equal(head[version], 0)
            image = axes.imshow(weights, cmap="cividis_r", vmin=0, vmax=1)
            axes.set_title(f"{version}, head {head['head']}")
            axes.set_xticks(range(len(tokens)), rotation=90, **labels)
            axes.set_yticks(range(len(tokens)), **labels)
            axes.grid(False)
    figure.colorbar(image, ax=panels, shrink=0.6, label="attention weight; white is under 0.0001")
    figure.supxlabel("key", fontsize=9.5)
    figure.supylabel("query", fontsize=9.5)
    return figure
