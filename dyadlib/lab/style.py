"""One look for every figure. An arm keeps its colour and marker in all the notebooks."""

from collections.abc import Iterable
from itertools import count
from typing import Any

import matplotlib as mpl
from cycler import cycler
from matplotlib.axis import Axis

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLACK, BLUE, ORANGE, GREEN, PINK = "#000000", "#0072B2", "#E69F00", "#009E73", "#CC79A7"
RED, SKY, GREY = "#D55E00", "#56B4E9", "#777777"

_LOOKS = {
    "dense": (BLACK, "o"),
    "original": (BLACK, "o"),
    "IT-4": (BLUE, "s"),
    "DYAD": (BLUE, "s"),
    "OT-4": (ORANGE, "^"),
    "DT-4": (GREEN, "D"),
    "IT-8": (PINK, "v"),
    "narrow": (GREY, "o"),
    "low-rank": (GREY, "X"),
    "Monarch": (RED, "*"),
    "block-diagonal": (RED, "h"),
    "IT-4+init": (SKY, "<"),
    "IT-4+rate": (SKY, ">"),
    "control": (GREY, "X"),
    "sparse": (RED, "^"),
    "unigram": (GREY, "x"),
    "landmark": (SKY, "P"),
}
_SPARE_COLOURS = (RED, SKY, GREEN, PINK, ORANGE, GREY, BLUE)
_SPARE_MARKERS = "Pp^dv<>hs*X"  # 11 and 7 share no factor, so all 77 pairs come up


def looks(arms: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Keywords for `plot`, by arm. No two of these arms get the same colour and marker."""
    names = list(dict.fromkeys(arms))
    chosen: dict[str, tuple[str, str]] = {}
    for name in names:
        if name in _LOOKS and _LOOKS[name] not in chosen.values():
            chosen[name] = _LOOKS[name]
    spares = ((_SPARE_COLOURS[n % 7], _SPARE_MARKERS[n % 11]) for n in count())
    for name in (name for name in names if name not in chosen):
        tried = [next(spares) for _ in range(77)]
        colours = {colour for colour, _ in chosen.values()}
        chosen[name] = min(tried, key=lambda look: (look in chosen.values(), look[0] in colours))
    return {name: {"color": chosen[name][0], "marker": chosen[name][1]} for name in names}


def in_order(arms: Iterable[str]) -> list[str]:
    """Dense first, then the paper's variants and their rivals, then the rest as they came."""
    known = list(_LOOKS)
    return sorted(dict.fromkeys(arms), key=lambda x: known.index(x) if x in known else len(known))


def plain_ticks(axis: Axis) -> None:
    """Label a short logarithmic axis at 1, 2 and 5, with no powers of ten."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "25"))


def use_style() -> None:
    """Make this the style of all later matplotlib figures."""
    mpl.rcParams.update(
        {
            "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, PINK, RED, SKY, GREY, BLACK]),
            "axes.axisbelow": True,
            "axes.grid": True,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 10,
            "figure.constrained_layout.use": True,
            "figure.facecolor": "white",
            "figure.figsize": (8, 3.6),
            "figure.titlesize": 11,
            "figure.titleweight": "bold",
            "font.size": 9.5,
            "grid.color": "#E6E6E6",
            "image.cmap": "cividis",
            "legend.frameon": False,
            "lines.linewidth": 1.5,
            "lines.markersize": 4.5,
            "pdf.fonttype": 42,  # TrueType, since journals refuse Type 3 fonts
        }
    )
